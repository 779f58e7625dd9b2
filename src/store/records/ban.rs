//! A ban as it is stored.

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BanTarget {
    Key(Arc<str>),
    Address(IpNet),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ban {
    pub target: BanTarget,
    /// When the ban was created or lifted.
    pub updated: Timestamp,
    /// `None` for a permanent ban. A lifted ban is stored as one that has expired.
    pub until: Option<Timestamp>,
    pub automatic: bool,
    pub reason: String,
}

impl Ban {
    pub fn is_active(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

impl BanTarget {
    pub fn get_kind(&self) -> &'static str {
        match self {
            Self::Key(_) => "key",
            Self::Address(_) => "address",
        }
    }

    pub fn get_name(&self) -> String {
        match self {
            Self::Key(id) => id.to_string(),
            Self::Address(network) if network.prefix_len() == network.max_prefix_len() => network.addr().to_string(),
            Self::Address(network) => network.to_string(),
        }
    }
}

impl fmt::Display for BanTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.get_kind(), self.get_name())
    }
}
