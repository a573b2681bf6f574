use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use gpumart_protocol::{Label, MIB, Offer, Score, ScoreBasis, sample};

use super::{
    compute::{digest_row, dots, narrow},
    memory::{PAGE_WORDS, SEGMENT_WORDS, fill_segment, page_of},
    verifier::run_challenge,
    *,
};

const TRIALS: u64 = 12_000;
const SMALL_COMPUTE: Compute = Compute { width: 16, depth: 3, rows: 128 };
/// One hop gives a cheating prover far better odds than the real 256 hops.
const SMALL_MEMORY: Memory = Memory { segments: 2, walkers: 128, hops: 1 };

fn seed(number: u64) -> Seed {
    Seed(B256::ZERO).derive("test", number)
}

fn provider() -> PeerKey {
    sample::identity(1).key()
}

/// A prover in this process. Its clock moves only when a device says that it has taken time.
struct Local<D> {
    prover: Prover<D>,
    clock_us: Arc<AtomicU64>,
}

impl<D: Device> ProverLink for Local<D> {
    fn call(&mut self, request: &Request, _: Duration) -> anyhow::Result<Option<Reply>> {
        Ok(Some(self.prover.answer(request)))
    }

    fn now(&self) -> Duration {
        Duration::from_micros(self.clock_us.load(Relaxed))
    }
}

fn exam<D: Device>(devices: Vec<D>, number: u64) -> Verifier<Local<D>> {
    let count = devices.len();
    let link = Local { prover: Prover::new(provider(), devices), clock_us: Arc::default() };
    let claim = HardwareClaim::SIMULATED;
    Verifier { link, provider: provider(), claim, devices: count, secret: seed(number) }
}

/// A device whose results come from a function of the task and its two seeds.
struct Fake<F>(F, Option<(Challenge, Seed)>);

impl<F: FnMut(Challenge, Seed, Seed) -> Vec<u64> + Send> Device for Fake<F> {
    fn prepare(&mut self, task: Challenge, filled: Seed) -> anyhow::Result<()> {
        self.1 = Some((task, filled));
        Ok(())
    }

    fn run(&mut self, seed: Seed) -> anyhow::Result<Vec<u64>> {
        let (task, filled) = self.1.unwrap();
        Ok(self.0(task, filled, seed))
    }
}

fn honest(task: Challenge, filled: Seed, seed: Seed) -> Vec<u64> {
    let mut cpu = Cpu::default();
    cpu.prepare(task, filled).unwrap();
    cpu.run(seed).unwrap()
}

fn assert_wrong_result(error: &anyhow::Error) {
    assert!(format!("{error:#}").contains("wrong result"), "{error:#}");
}

/// Counts the trials that a prover passes. Every other trial must fail with a wrong result.
fn passes(task: Challenge, trials: u64, prove: fn(Challenge, Seed, Seed) -> Vec<u64>) -> usize {
    let passes = |number: &u64| {
        let outcome = run_challenge(&mut [exam(vec![Fake(prove, None)], *number)], |_| task);
        outcome.inspect_err(assert_wrong_result).is_ok()
    };
    (0..trials).filter(passes).count()
}

#[test]
fn an_honest_prover_always_passes() {
    assert_eq!(passes(Challenge::Compute(SMALL_COMPUTE), 200, honest), 200);
    assert_eq!(passes(Challenge::Memory(SMALL_MEMORY), 20, honest), 20);
    let mut leases = [exam(vec![Cpu::default(), Cpu::default()], 1), exam(vec![Cpu::default()], 2)];
    assert_eq!(examine(&mut leases).unwrap().len(), 2);
}

#[test]
fn a_prover_that_skips_half_of_the_rows_never_passes() {
    let half = |task: Challenge, filled, seed| {
        let mut results =
            task.compute_results(filled, seed, &Vec::from_iter(0..task.results() / 2));
        results.resize(task.results() as usize, 0);
        results
    };
    assert_eq!(passes(Challenge::Compute(SMALL_COMPUTE), TRIALS, half), 0);
}

#[test]
fn one_wrong_row_in_128_is_missed_as_often_as_32_fair_picks_would_miss_it() {
    let nearly = |task, filled, seed| {
        let mut results = honest(task, filled, seed);
        results[77] ^= 1;
        results
    };
    // (127/128)³² is 0.778.
    let passed = passes(Challenge::Compute(SMALL_COMPUTE), 1000, nearly);
    assert!((730..830).contains(&passed), "{passed}");
}

/// Multiplies rows by each matrix in turn, or by their product, narrowing with a plain cast.
fn linear(task: Compute, seed: Seed, multiplies_first: bool) -> Vec<Vec<i32>> {
    let line = |key, number| {
        let mut line = vec![0; task.width as usize];
        Compute::line(key, number, &mut line);
        line
    };
    let cast = |sums: &Vec<i32>| Vec::from_iter(sums.iter().map(|sum| i16::from(*sum as i8)));
    let times = |rows: &[Vec<i16>], columns: &[Vec<i16>]| -> Vec<Vec<i32>> {
        let sums = |row: &Vec<i16>| columns.iter().map(|it| dots(row, [it])[0]).collect();
        rows.iter().map(sums).collect()
    };
    let through_all = |mut rows: Vec<Vec<i16>>| {
        let mut sums = Vec::new();
        for layer in 0..task.depth {
            let key = Compute::layer_keys(seed, layer).0;
            sums = times(&rows, &Vec::from_iter((0..task.width).map(|it| line(key, it))));
            rows = sums.iter().map(cast).collect();
        }
        sums
    };
    let rows_key = Compute::rows_key(seed);
    let rows = Vec::from_iter((0..task.rows).map(|number| line(rows_key, number)));
    if !multiplies_first {
        return through_all(rows);
    }
    let side = 0..task.width as usize;
    let unit = side.clone().map(|i| side.clone().map(|j| i16::from(i == j)).collect()).collect();
    let product: Vec<_> = through_all(unit).iter().map(cast).collect();
    times(&rows, &Vec::from_iter(side.map(|j| product.iter().map(|row| row[j]).collect())))
}

#[test]
fn a_prover_that_multiplies_the_matrices_first_never_passes() {
    // The shortcut would work if the narrowing were a cast.
    let low_bytes = |first| {
        Vec::from_iter(linear(SMALL_COMPUTE, seed(0), first).concat().iter().map(|it| *it as i8))
    };
    assert_eq!(low_bytes(true), low_bytes(false));

    let shortcut = |_, _, seed| {
        let salt = Compute::layer_keys(seed, SMALL_COMPUTE.depth - 1).1;
        let finish = |sums: Vec<i32>| {
            let row = sums.into_iter().zip(0..).map(|(sum, at)| narrow(sum, salt, at).into());
            digest_row(&Vec::from_iter(row))
        };
        linear(SMALL_COMPUTE, seed, true).into_iter().map(finish).collect()
    };
    assert_eq!(passes(Challenge::Compute(SMALL_COMPUTE), TRIALS, shortcut), 0);
}

#[test]
fn the_narrowing_heeds_every_bit_and_does_not_decay() {
    for bit in 0..32 {
        let differs = |sum: &i32| narrow(*sum, 7, 0) != narrow(sum ^ 1 << bit, 7, 0);
        assert!((0..1000).filter(differs).count() > 980, "bit {bit}");
    }
    // Even a row of zeroes yields every int8 value.
    let spread: std::collections::BTreeSet<_> = (0..4096).map(|at| narrow(0, 0, at)).collect();
    assert_eq!(spread.len(), 256);
}

/// Runs the walks with only half of the segments stored. `lacking` fills in a missing segment.
fn with_half_the_memory(
    task: Memory,
    filled: Seed,
    seed: Seed,
    mut lacking: impl FnMut(u64, &mut [u64; SEGMENT_WORDS]),
) -> Vec<u64> {
    let (key, walkers_key) = (Memory::segments_key(filled), Memory::walkers_key(seed));
    let mut held = vec![[0; SEGMENT_WORDS]; task.segments as usize / 2];
    (0..).zip(&mut held).for_each(|(number, segment)| fill_segment(key, number, segment));
    let mut spare = [0; SEGMENT_WORDS];
    let mut read = |number: u64, first| match held.get(number as usize) {
        Some(segment) => page_of(segment, first),
        None => {
            lacking(number, &mut spare);
            page_of(&spare, first)
        }
    };
    (0..task.walkers).map(|walker| task.walk(walkers_key, walker, &mut read)).collect()
}

#[test]
fn a_prover_with_half_of_the_memory_never_passes() {
    let guessing = |_, filled, seed| with_half_the_memory(SMALL_MEMORY, filled, seed, |_, _| ());
    assert_eq!(passes(Challenge::Memory(SMALL_MEMORY), TRIALS, guessing), 0);
}

#[test]
fn one_that_grows_the_other_half_again_is_right_but_late() {
    let task = Memory { segments: 8, walkers: 128, hops: 16 };
    // The prover mixes words at four times its claimed rate, the most that its memory allows.
    let claim = HardwareClaim { read_bytes: task.read_bytes() / 2, ..HardwareClaim::SIMULATED };
    let words_per_s = 4 * claim.read_bytes / 8;
    let sit = |is_timed: bool| {
        let clock_us = Arc::<AtomicU64>::default();
        let clock = clock_us.clone();
        let prove = move |_, filled, seed| {
            let mut words = task.walkers * task.hops * PAGE_WORDS as u64;
            let results = with_half_the_memory(task, filled, seed, |number, to| {
                fill_segment(Memory::segments_key(filled), number, to);
                words += 2 * SEGMENT_WORDS as u64 * u64::from(is_timed);
            });
            clock.fetch_add(words * 1_000_000 / words_per_s, Relaxed);
            results
        };
        let mut exam = Verifier { claim, ..exam(vec![Fake(prove, None)], 1) };
        exam.link.clock_us = clock_us;
        run_challenge(&mut [exam], |_| Challenge::Memory(task))
    };
    sit(false).unwrap();
    assert!(format!("{:#}", sit(true).unwrap_err()).contains("missed the deadline of 3.4 s"));
}

/// Runs an H100-sized challenge on a fake clock, and returns the error. The fake prover computes
/// nothing, so if it meets the deadline it refuses to open its results with "it was in time".
fn h100_at(share_of_claim: f64, size: fn(&HardwareClaim) -> Challenge) -> String {
    struct Timed(Duration, Duration);
    impl ProverLink for Timed {
        fn call(&mut self, request: &Request, _: Duration) -> anyhow::Result<Option<Reply>> {
            Ok(Some(match request {
                Request::Prepare { .. } => Reply::Ready,
                Request::Run { .. } => {
                    self.0 += self.1;
                    Reply::Committed(vec![B256::ZERO])
                }
                Request::Open { .. } => Reply::Refused("it was in time".to_owned()),
            }))
        }

        fn now(&self) -> Duration {
            self.0
        }
    }
    let claim = HardwareClaim::of(&sample::offer("H100 SXM 80GB", None, "2"));
    let task = size(&claim);
    let rate = if let Challenge::Compute(_) = task { claim.operations } else { claim.read_bytes };
    let takes = Duration::from_secs_f64(task.work() as f64 / (rate as f64 * share_of_claim));
    let link = Timed(Duration::ZERO, takes);
    let exam = Verifier { link, provider: provider(), claim, devices: 1, secret: seed(1) };
    format!("{:#}", run_challenge(&mut [exam], size).unwrap_err())
}

#[test]
fn a_prover_that_claims_twice_its_speed_misses_the_deadline() {
    let sizes: [fn(&HardwareClaim) -> Challenge; 2] =
        [|claim| Challenge::Compute(claim.compute()), |claim| Challenge::Memory(claim.memory())];
    for size in sizes {
        assert!(h100_at(1.0, size).ends_with("it was in time"));
        assert!(h100_at(0.7, size).ends_with("it was in time"));
        assert!(h100_at(0.5, size).contains("it missed the deadline of 3.4 s"));
    }
}

#[test]
fn one_card_cannot_answer_for_two() {
    let first = Arc::new(std::sync::OnceLock::new());
    let copying = || {
        let first = first.clone();
        let copy =
            move |task, filled, seed| first.get_or_init(|| honest(task, filled, seed)).clone();
        Fake(copy, None)
    };
    let mut lease = [exam(vec![copying(), copying()], 1)];
    let outcome = run_challenge(&mut lease, |_| Challenge::Compute(SMALL_COMPUTE));
    assert_wrong_result(&outcome.unwrap_err());
}

#[test]
fn an_honest_providers_prover_cannot_answer_for_another() {
    let relayed = Verifier { provider: sample::identity(2).key(), ..exam(vec![Cpu::default()], 1) };
    let outcome = run_challenge(&mut [relayed], |_| Challenge::Compute(SMALL_COMPUTE));
    assert_wrong_result(&outcome.unwrap_err());
}

#[test]
fn an_offer_is_held_to_its_data_sheet_whatever_it_declares() {
    let scored = |gpu, slice, tflops: u64| {
        let (name, basis) = (Label::lossy("tflops"), ScoreBasis::Declared);
        let scores = vec![Score { name, millis: tflops.saturating_mul(1000), basis }];
        HardwareClaim::of(&Offer { scores, ..sample::offer(gpu, slice, "2") })
    };
    let tops = |claim: HardwareClaim| claim.operations / 1_000_000_000_000;
    assert_eq!(tops(scored("H100 SXM 80GB", None, 1)), 989);
    assert_eq!(tops(scored("H100 SXM 80GB", None, 2000)), 2000);
    assert_eq!(tops(scored("H100 SXM 80GB", Some("1g.10gb"), 1)), 141);
    assert_eq!(tops(scored("Z9 Ultra", None, 40)), 40);
    assert_eq!(tops(scored("T4", None, 65)), 30);
    assert_eq!(tops(scored("GB300", None, 2500)), 100);

    let sized = |gpu: &str, slice: Option<&str>, vram_mib| {
        HardwareClaim::of(&Offer { vram_mib, ..sample::offer(gpu, slice, "2") })
    };
    let memory_mib = |gpu, slice| sized(gpu, slice, 1).memory_bytes / MIB;
    assert_eq!((memory_mib("H100", None), memory_mib("Z9", Some("3g.40GB"))), (71_358, 35_840));
    for model in gpumart_market::Model::all() {
        for slice in model.slices() {
            let claim = sized(model.name, Some(&slice.name), slice.vram_mib);
            assert_eq!(claim.memory_bytes, slice.vram_mib * MIB, "{}", slice.name);
        }
    }

    let smallest = sized("A100 SXM 40GB", Some("1g.5gb"), 4864);
    let absurd = HardwareClaim { memory_bytes: 1 << 40, ..scored("Z9", None, u64::MAX) };
    for claim in [scored("B200", None, 1), smallest, HardwareClaim::SIMULATED, absurd] {
        let (compute, memory) = (claim.compute(), claim.memory());
        Challenge::Compute(compute).validate().unwrap();
        Challenge::Memory(memory).validate().unwrap();
        let walkers_bytes = memory.walkers * (2 * Memory::LANES + 1) * 8;
        assert!(walkers_bytes < claim.memory_bytes / 32, "{claim:?}");
    }
    assert_eq!(smallest.memory().bytes(), 3344 * MIB);
}

#[test]
fn a_prover_refuses_what_is_out_of_turn_or_out_of_bounds() {
    let mut prover = Prover::new(provider(), vec![Cpu::default()]);
    let prepare = |task| Request::Prepare { task, seed: seed(1) };
    for request in [
        Request::Run { seed: seed(1) },
        Request::Open { picks: vec![vec![0]] },
        prepare(Challenge::Compute(Compute { rows: u64::MAX, ..SMALL_COMPUTE })),
        prepare(Challenge::Compute(Compute { width: 0, ..SMALL_COMPUTE })),
        prepare(Challenge::Compute(Compute { width: 1 << 14, ..SMALL_COMPUTE })),
        prepare(Challenge::Memory(Memory { segments: 1 << 20, ..SMALL_MEMORY })),
        prepare(Challenge::Memory(Memory { hops: u64::MAX, ..SMALL_MEMORY })),
    ] {
        assert!(matches!(prover.answer(&request), Reply::Refused(_)), "{request:?}");
    }
}

/// Released provers compute these values. If this fails, add a new kind of task instead.
#[test]
fn the_arithmetic_is_frozen() {
    let compute = Challenge::Compute(Compute { width: 2048, depth: 2, rows: 128 });
    let memory = Challenge::Memory(Memory { segments: 1000, walkers: 128, hops: 9 });
    let results = [compute, memory].map(|task| task.compute_results(seed(1), seed(2), &[127])[0]);
    assert_eq!(results, [13852492327671080173, 8226316904524442953]);
}
