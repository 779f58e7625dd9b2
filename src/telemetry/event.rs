//! An occurrence that can trigger an alert.

use crate::config::Topic;

#[derive(Clone, Debug)]
pub struct Event {
    pub topic: Topic,
    /// Events with the same `topic` and `cause` form one alert group, and are summed into one message.
    pub cause: String,
    pub key: Option<String>,
    pub message: String,
    pub count: u64,
}

impl Event {
    pub fn new(topic: Topic, cause: impl Into<String>, message: impl Into<String>) -> Self {
        Self { topic, cause: cause.into(), key: None, message: message.into(), count: 1 }
    }

    pub fn with_key(self, key: Option<&str>) -> Self {
        Self { key: key.map(str::to_owned), ..self }
    }
}
