//! Tries the next match in parallel while a better one is slow to answer.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

/// How long each attempt runs before the next one starts.
const HEAD_START: Duration = Duration::from_millis(250);

/// Starts `count` attempts in order, and returns the best that succeeds in time. Once one succeeds,
/// each better one gets the winner's `grace`, counted from its own start. Errors go into `faults`.
pub(crate) async fn best_of<T, E, F: Future<Output = Result<T, E>>>(
    count: usize,
    start: impl Fn(usize) -> F,
    grace: impl Fn(usize) -> Duration,
    faults: &mut BTreeMap<usize, E>,
) -> Option<(usize, T)> {
    let (mut running, mut since) = (FuturesUnordered::new(), BTreeMap::new());
    let (mut best, mut waiting) = (None::<(usize, T)>, 0..count);
    loop {
        let now = Instant::now();
        let deadline = match (&best, waiting.is_empty()) {
            (Some((place, _)), _) => match since.range(..place).next_back() {
                Some((_, asked)) => Some(*asked + grace(*place)),
                None => return best,
            },
            (None, true) => None,
            (None, false) => {
                let place = waiting.next()?;
                since.insert(place, now);
                running.push(start(place).map(move |result| (place, result)));
                Some(now + HEAD_START)
            }
        };
        let ended = match deadline {
            Some(deadline) => timeout_at(deadline, running.next()).await.ok().flatten(),
            None => Some(running.next().await?),
        };
        match ended {
            None if best.is_some() => return best,
            None => {}
            Some((place, result)) => {
                since.remove(&place);
                match result {
                    Err(fault) => drop(faults.insert(place, fault)),
                    Ok(_) if best.as_ref().is_some_and(|(better, _)| *better < place) => {}
                    Ok(value) => best = Some((place, value)),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_match_is_waited_for_and_a_dead_one_is_not() {
        const DEAD: (u64, bool) = (25_000, false);
        for (tries, winner, failed, waited_ms) in [
            (&[(10, true), (1, true)][..], Some(0), 0, 10),
            (&[(2000, true), (1, true)], Some(0), 0, 2000),
            (&[(5, false), (5, false), (5, true)], Some(2), 2, 15),
            (&[DEAD, DEAD, DEAD, (10, true)], Some(3), 0, 3500),
            (&[DEAD, DEAD], None, 2, 25_250),
            (&[], None, 0, 0),
        ] {
            let start = async |at: usize| {
                tokio::time::sleep(Duration::from_millis(tries[at].0)).await;
                tries[at].1.then_some(()).ok_or(())
            };
            let (began, mut faults) = (Instant::now(), BTreeMap::new());
            let won = best_of(tries.len(), start, |_| Duration::from_secs(3), &mut faults).await;
            assert_eq!(won.map(|(at, ())| at), winner);
            assert_eq!((faults.len(), began.elapsed().as_millis()), (failed, waited_ms));
        }
    }
}
