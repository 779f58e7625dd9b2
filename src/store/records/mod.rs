//! The stored form of keys, bans, jobs and usage.

mod ban;
mod job;
mod key;
mod usage;

pub use self::ban::{Ban, BanTarget};
pub use self::job::{Job, JobProgress, JobRequest, JobResponse, JobState};
pub use self::key::Key;
pub use self::usage::{Breach, Counts, Granularity, UsageRow};
