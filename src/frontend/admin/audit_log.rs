//! Logs the changes that are made through the admin API.

pub(super) fn log_change(action: &str, target: &str) {
    tracing::info!(action, subject = target, "the admin API made a change");
}
