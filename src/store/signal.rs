//! Short-lived notices from one instance, or a command, to all instances.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Collection, Document, Record};
use crate::ratelimit::{CounterSetKey, MINUTE, UnixMicros};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signal {
    pub sender: String,
    pub sent: Timestamp,
    pub notice: Notice,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// These counters have been cleared.
    Reset(Vec<CounterSetKey>),
    /// A write has invalidated the cached responses of this scope.
    Wrote(usize),
}

impl Record for Signal {
    const COLLECTION: Collection = Collection::Signals;

    /// `Wrote` notices of one sender and scope have the same id, so that a later one replaces an earlier one.
    fn get_id(&self) -> String {
        match self.notice {
            Notice::Reset(_) => format!("{}:{}", self.sender, self.sent.as_microsecond()),
            Notice::Wrote(scope) => format!("{}:wrote:{scope}", self.sender),
        }
    }

    fn get_updated_at(&self) -> Timestamp {
        self.sent
    }

    fn to_document(&self) -> Document {
        Document::from_record(self, Some(UnixMicros::from(self.sent) + 5 * MINUTE))
    }
}
