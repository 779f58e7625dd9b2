//! Encodes transactions for `counters.lua` and decodes its reply. That script documents both formats.

use std::sync::LazyLock;

use ahash::AHashMap;
use bytes::{Buf, BufMut};

use super::client::{RedisClient, Script};
use crate::ratelimit::{Algorithm, CounterSetKey, CounterState, Transaction, TransactionResult, UnixMicros};
use crate::store::{Result, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("counters.lua")));

/// Returns `PREFIX:count:{SUBJECT}:SCOPE`, in hex. The hash tag puts all counter sets of a subject in one Cluster slot.
pub(super) fn build_counter_key(prefix: &str, key: CounterSetKey) -> String {
    let mut digits = [0; 48];
    let (subject_digits, scope_digits) = digits.split_at_mut(32);
    let _ = hex::encode_to_slice(key.subject.0, subject_digits);
    let _ = hex::encode_to_slice(key.scope.to_be_bytes(), scope_digits);
    let digits = str::from_utf8(&digits).unwrap_or_default();
    [prefix, ":count:{", &digits[..32], "}:", &digits[32..]].concat()
}

/// The keys and the argument of one script call. In a Cluster the keys must share a slot.
pub(super) struct CounterRequest {
    pub keys: Vec<String>,
    payload: Vec<u8>,
}

impl CounterRequest {
    /// The script applies `transactions` in order.
    pub fn encode<'a>(prefix: &str, transactions: impl ExactSizeIterator<Item = &'a Transaction>) -> Self {
        let (mut keys, mut key_indexes) =
            (Vec::with_capacity(transactions.len()), AHashMap::with_capacity(transactions.len()));
        let mut payload = Vec::with_capacity(transactions.len() * 96);
        for transaction in transactions {
            payload.put_f64_le(transaction.now.as_micros() as f64);
            payload.put_f64_le(transaction.scheduled_at.as_micros() as f64);
            payload.put_u16_le(transaction.updates.len() as u16);
            for update in &transaction.updates {
                payload.put_u16_le(*key_indexes.entry(update.key).or_insert_with(|| {
                    keys.push(build_counter_key(prefix, update.key));
                    keys.len() as u16
                }));
                let (algorithm_code, expiry_or_rate) = match update.algorithm {
                    Algorithm::ExpiryLog { expires } => (0, expires.as_micros() as f64),
                    Algorithm::LeakyBucket { rate } => (1, rate),
                };
                payload.put_slice(&[update.mode as u8, algorithm_code]);
                [update.counter.0 as f64, update.amount, update.capacity, expiry_or_rate]
                    .into_iter()
                    .for_each(|number| payload.put_f64_le(number));
            }
        }
        Self { keys, payload }
    }

    /// Returns the reply for [`decode_reply`]. It has no timeout.
    pub async fn send(self, client: RedisClient) -> Result<Vec<u8>> {
        client.eval_once(&SCRIPT, &self.keys, self.payload).await
    }
}

pub(super) fn decode_reply<'a>(
    transactions: impl Iterator<Item = &'a Transaction>,
    mut reply: &[u8],
) -> Result<Vec<TransactionResult>> {
    let results =
        transactions.map(|transaction| decode_result(transaction, &mut reply)).collect::<std::result::Result<_, _>>();
    results.map_err(|_| StoreError::Unavailable("the reply of the counter script is truncated".into()))
}

fn decode_result(
    transaction: &Transaction,
    reply: &mut &[u8],
) -> std::result::Result<TransactionResult, bytes::TryGetError> {
    let mut result = TransactionResult { is_allowed: true, states: Default::default() };
    for _ in &transaction.updates {
        result.is_allowed = reply.try_get_u8()? == 1;
        result.states.push(CounterState {
            used: reply.try_get_f64_le()?,
            next_expiry: UnixMicros::from_micros(reply.try_get_f64_le()? as i64),
            available_at: UnixMicros::from_micros(reply.try_get_f64_le()? as i64),
        });
    }
    Ok(result)
}
