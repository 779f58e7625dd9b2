//! An API key in memory.

use crate::config::KeyRecord;
use crate::ratelimit::{Rate, SubjectId};

#[derive(Debug)]
pub struct Key {
    pub record: KeyRecord,
    pub account_id: SubjectId,
    pub key_id: SubjectId,
    pub rates: Box<[Rate]>,
    /// True if the key is defined in `proxy.toml`, in which case no command can change it.
    pub is_from_config: bool,
}

impl Key {
    pub fn new(mut record: KeyRecord, is_from_config: bool) -> Self {
        // Equal strings share one allocation.
        if record.account == record.id {
            record.account = record.id.clone();
        }
        Self {
            account_id: SubjectId::from_account(&record.account),
            key_id: SubjectId::from_key(&record.id),
            rates: record.limits.iter().filter_map(|rate| rate.parse().ok()).collect(),
            is_from_config,
            record,
        }
    }
}
