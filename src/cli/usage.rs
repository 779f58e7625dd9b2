//! The `usage` and `breaches` commands.

use std::pin::pin;

use anyhow::Result;
use futures_util::TryStreamExt;

use super::context::CommandContext;
use super::output::{Output, format_timestamp};
use crate::management::{USAGE_CSV_HEADER, UsageFilter, format_usage_csv};
use crate::store::Counts;

/// CSV and JSON are streamed one period at a time. A table is buffered, because its column widths depend on all rows.
pub(super) async fn print_usage(
    context: &CommandContext,
    filter: UsageFilter,
    is_csv: bool,
    out: &mut Output,
) -> Result<()> {
    let (mut periods, mut table_lines) = (pin!(context.create_usage_service().stream_usage(filter)?), Vec::new());
    if is_csv {
        out.write_bytes(USAGE_CSV_HEADER)?;
    }
    while let Some(lines) = periods.try_next().await? {
        match (is_csv, out.is_json) {
            (true, _) => out.write_bytes(&format_usage_csv(&lines))?,
            (_, true) => out.print_json_items(&lines)?,
            _ => table_lines.extend(lines),
        }
    }
    if is_csv {
        return Ok(());
    }
    out.print_list(
        &table_lines,
        ["period", "key", "account", "allowed", "limited", "cost"],
        "No recorded usage matches the filter.",
        |line| {
            let Counts { allowed, limited, cost } = line.counts;
            [
                line.period.to_string(),
                line.key.to_string(),
                line.account.to_string(),
                allowed.to_string(),
                limited.to_string(),
                cost.to_string(),
            ]
        },
    )
}

pub(super) async fn print_breaches(context: &CommandContext, key: Option<&str>, out: &mut Output) -> Result<()> {
    out.print_list(
        &context.create_usage_service().list_breaches(key).await?,
        ["time", "client", "route", "limit", "rejected"],
        "No breach is recorded.",
        |breach| {
            let client = breach.key.clone().or_else(|| breach.address.clone()).unwrap_or_default();
            [
                format_timestamp(breach.time),
                client,
                breach.route.clone(),
                breach.limit.clone(),
                breach.count.to_string(),
            ]
        },
    )
}
