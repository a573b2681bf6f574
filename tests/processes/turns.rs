//! Giving the whole machine to a test that must meet a real deadline.

use std::{
    any::Any,
    cell::OnceCell,
    sync::{PoisonError, RwLock},
};

static MACHINE: RwLock<()> = RwLock::new(());

thread_local! {
    /// Each test has a thread, and holds its turn until that ends.
    static TURN: OnceCell<Box<dyn Any>> = const { OnceCell::new() };
}

pub(crate) fn run_beside_others() {
    let take = || Box::new(MACHINE.read().unwrap_or_else(PoisonError::into_inner)) as _;
    TURN.with(|turn| _ = turn.get_or_init(take));
}

/// It must come before the test's first market.
pub(crate) fn run_alone() {
    let whole = Box::new(MACHINE.write().unwrap_or_else(PoisonError::into_inner));
    TURN.with(|turn| assert!(turn.set(whole).is_ok()));
}
