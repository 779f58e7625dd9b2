//! Applies a transaction whose counters are not all in one store, or not in one Redis slot.

use super::{CounterSetKey, CounterState, Micros, Transaction, TransactionResult, UpdateMode};

/// Applies the updates of one group after another with `apply_part`, in order of first appearance.
/// If a group is rejected or fails, the earlier groups are reverted. A rejection makes the later groups read-only.
pub async fn apply_in_parts<G: PartialEq, E, F: Future<Output = Result<TransactionResult, E>>>(
    transaction: &Transaction,
    get_group: impl Fn(CounterSetKey) -> G,
    apply_part: impl Fn(Transaction) -> F,
) -> Result<TransactionResult, E> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, update) in transaction.updates.iter().enumerate() {
        match groups.iter_mut().find(|indexes| get_group(transaction.updates[indexes[0]].key) == get_group(update.key))
        {
            Some(indexes) => indexes.push(index),
            None => groups.push(vec![index]),
        }
    }
    let mut combined_result = TransactionResult {
        is_allowed: true,
        states: transaction.updates.iter().map(|_| CounterState::default()).collect(),
    };
    let (mut allowed_group_count, mut first_error) = (0, None);
    for indexes in &groups {
        let updates = indexes.iter().map(|&index| match transaction.updates[index] {
            update if combined_result.is_allowed || update.mode == UpdateMode::Release => update,
            update => update.with_mode(UpdateMode::Read),
        });
        match apply_part(Transaction { updates: updates.collect(), ..*transaction }).await {
            Ok(result) => {
                indexes.iter().zip(result.states).for_each(|(&index, state)| combined_result.states[index] = state);
                combined_result.is_allowed &= result.is_allowed;
                allowed_group_count += usize::from(combined_result.is_allowed);
            }
            Err(error) => {
                (combined_result.is_allowed, first_error) = (false, Some(error));
                break;
            }
        }
    }
    for mut indexes in groups.into_iter().take(if combined_result.is_allowed { 0 } else { allowed_group_count }) {
        indexes.retain(|&index| {
            transaction.updates[index].was_applied(&combined_result.states[index], transaction.scheduled_at)
        });
        let reversal = Transaction {
            updates: indexes.iter().map(|&index| transaction.updates[index].to_release(Micros::ZERO)).collect(),
            ..*transaction
        };
        if !indexes.is_empty()
            && let Ok(result) = apply_part(reversal).await
        {
            for (index, state) in indexes.into_iter().zip(result.states) {
                combined_result.states[index] =
                    CounterState { available_at: combined_result.states[index].available_at, ..state };
            }
        }
    }
    first_error.map_or(Ok(combined_result), Err)
}
