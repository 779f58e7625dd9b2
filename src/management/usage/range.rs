//! Maps the `from` and `to` of a usage report to stored periods.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::views::ReportGranularity;
use crate::config::Retention;
use crate::management::parameter_error::ParameterError;
use crate::ratelimit::{DAY, HOUR, Micros, Period, UnixMicros, Window, parse_timestamp};
use crate::store::Granularity;

/// Ranges of period indexes, in chronological order.
pub(super) type PeriodRanges = Vec<(Granularity, Range<i64>)>;

pub(super) fn parse_range(from: Option<&str>, to: Option<&str>) -> Result<Range<UnixMicros>, ParameterError> {
    let start = from.map(|text| parse_bound("from", text)).transpose()?.map_or(UnixMicros::EPOCH, |bound| bound.start);
    let end = to.map(|text| parse_bound("to", text)).transpose()?.map_or(UnixMicros::MAX, |bound| bound.end);
    match from.zip(to) {
        Some((from, to)) if start >= end => Err(ParameterError::EmptyRange { from: from.into(), to: to.into() }),
        _ => Ok(start.max(UnixMicros::EPOCH)..end.max(UnixMicros::EPOCH)),
    }
}

/// Returns the whole days in `range`, and the hours of a day that it covers partially.
///
/// Both bounds are rounded down to the hour, so ranges that share a bound neither overlap nor leave a gap,
/// and the report for a range that has ended does not grow afterwards.
pub(super) fn select_periods(
    range: Range<UnixMicros>,
    by: ReportGranularity,
    now: UnixMicros,
    retention: Retention,
) -> Result<PeriodRanges, ParameterError> {
    let [hourly_start, daily_start] = Granularity::BOTH.map(|granularity| {
        UnixMicros::EPOCH
            + granularity.get_first_retained_period(now, granularity.get_retention(retention))
                * granularity.get_duration()
    });
    let to_periods = |granularity: Granularity, start, end| {
        (granularity, granularity.get_period_index(start)..granularity.get_period_index(end))
    };
    let (start, end) = (range.start.round_down(HOUR), range.end.round_down(HOUR));
    // There is no usage after the current hour, so today's total can replace its hours.
    let end = if end > now { (now + Micros::from_micros(1)).round_up(DAY) } else { end };
    if by == ReportGranularity::Hour {
        return Ok(vec![to_periods(Granularity::Hour, start.max(hourly_start), end)]);
    }
    let start = start.max(daily_start).min(end);
    let first_midnight = start.round_up(DAY).min(end);
    let last_midnight = end.round_down(DAY).max(first_midnight);
    for (parameter, bound, hours) in [("from", start, start..first_midnight), ("to", end, last_midnight..end)] {
        if !hours.is_empty() && hours.start < hourly_start {
            return Err(ParameterError::HourlyUsageExpired {
                parameter,
                bound: bound.to_timestamp(),
                retention: retention.hourly,
            });
        }
    }
    Ok(vec![
        to_periods(Granularity::Hour, start, first_midnight),
        to_periods(Granularity::Day, first_midnight, last_midnight),
        to_periods(Granularity::Hour, last_midnight, end),
    ])
}

/// Returns the interval of a month or a day, or the empty interval at a timestamp.
fn parse_bound(parameter: &'static str, text: &str) -> Result<Range<UnixMicros>, ParameterError> {
    let text = text.trim();
    let parse_start = |text| {
        parse_timestamp(text, None)
            .map(UnixMicros::from)
            .map_err(|error| ParameterError::from_timestamp(parameter, error))
    };
    let first_day = format!("{text}-01");
    if text.len() == "2030-01".len() && first_day.parse::<Date>().is_ok() {
        let (start, end) = Period::new(Window::Month, TimeZone::UTC).get_bounds(parse_start(&first_day)?);
        return Ok(start..end);
    }
    let start = parse_start(text)?;
    let has_time = text.contains(':') || text.parse::<Timestamp>().is_ok();
    Ok(start..if has_time { start } else { start + DAY })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns each selected hour up to the current one, in order.
    fn list_hours(
        range: Range<UnixMicros>,
        by: ReportGranularity,
        now: UnixMicros,
        retention: Retention,
    ) -> Result<Vec<i64>, ParameterError> {
        let hours = select_periods(range, by, now, retention)?.into_iter().flat_map(|(granularity, periods)| {
            let hour_count = granularity.get_duration() / HOUR;
            periods.start * hour_count..periods.end * hour_count
        });
        Ok(hours.filter(|hour| *hour <= Granularity::Hour.get_period_index(now)).collect())
    }

    fn generate_duration(range: Range<Micros>) -> impl Strategy<Value = Micros> {
        (range.start.as_micros()..range.end.as_micros()).prop_map(Micros::from_micros)
    }

    fn generate_offset() -> impl Strategy<Value = Micros> {
        prop_oneof![
            generate_duration(-2 * HOUR..2 * HOUR),
            generate_duration(-2 * DAY..2 * DAY),
            generate_duration(-120 * DAY..DAY)
        ]
    }

    proptest! {
        #[test]
        fn adjacent_ranges_select_each_hour_exactly_once(
            now in generate_duration(20_000 * DAY..21_000 * DAY).prop_map(|offset| UnixMicros::EPOCH + offset),
            offsets in prop::collection::vec(generate_offset(), 1..4),
            alignment in prop::sample::select(vec![Micros::from_micros(1), HOUR / 2, HOUR, DAY]),
            by in prop::sample::select(vec![ReportGranularity::Hour, ReportGranularity::Day, ReportGranularity::Month]),
            hourly in generate_duration(HOUR..150 * DAY),
        ) {
            let retention = Retention { hourly, daily: 60 * DAY };
            let mut bounds = vec![UnixMicros::EPOCH, UnixMicros::MAX];
            bounds.extend(offsets.iter().map(|offset| (now + *offset).round_down(alignment)));
            bounds.sort_unstable();
            let parts: Result<Vec<_>, _> =
                bounds.windows(2).map(|pair| list_hours(pair[0]..pair[1], by, now, retention)).collect();
            match parts {
                Ok(parts) => prop_assert_eq!(parts.concat(), list_hours(UnixMicros::EPOCH..UnixMicros::MAX, by, now, retention).unwrap()),
                Err(error) => {
                    let needs_expired_hours =
                        |bound: &UnixMicros| bound.since_epoch() % DAY >= HOUR && bound.round_down(DAY) < now - hourly;
                    prop_assert!(by != ReportGranularity::Hour && bounds.iter().any(needs_expired_hours), "{}", error);
                }
            }
        }
    }

    #[test]
    fn timestamp_in_any_notation_is_the_same_bound_for_from_and_to() {
        for text in ["2030-02-01T00:00:00+05:30", "20300131T183000Z", "2030-01-31T18Z", "2030-01-31 18:30"] {
            let (before, after) = (parse_range(None, Some(text)).unwrap(), parse_range(Some(text), None).unwrap());
            assert_eq!(before.end, after.start, "{text}");
        }
    }
}
