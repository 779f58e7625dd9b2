//! The boundaries of fixed windows in the local time and calendar of a time zone.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::civil::{Date, DateTime, date};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

use super::{DAY, Micros, UnixMicros, Window};

/// The origin of periods of whole days. It is a Monday, so that weeks begin on Monday.
const FIRST_MONDAY: Date = date(1970, 1, 5);

#[derive(Debug)]
pub struct Period {
    window: Window,
    zone: TimeZone,
    /// How much earlier or later than its send time an upstream may count a request. Zero for a client's limit.
    margin: Micros,
    /// Caches the calendar computation: the period of every time in `cached_from..cached_end` ends at `cached_end`.
    cached_end: AtomicI64,
    cached_from: AtomicI64,
}

impl Period {
    pub fn new(window: Window, zone: TimeZone) -> Self {
        Self {
            window,
            zone,
            margin: Micros::ZERO,
            cached_end: AtomicI64::new(0),
            cached_from: AtomicI64::new(UnixMicros::NEVER.as_micros()),
        }
    }

    pub(super) fn copy_with_margin(&self, margin: Micros) -> Self {
        Self { margin, ..Self::new(self.window, self.zone.clone()) }
    }

    pub fn get_margin(&self) -> Micros {
        self.margin
    }

    /// Returns when the amount of a request sent at `at` expires. Within `margin` of a boundary, the request counts in
    /// both periods.
    pub fn get_expiry(&self, at: UnixMicros) -> UnixMicros {
        self.get_end(at + self.margin) + self.margin
    }

    /// Returns the start and end of the period whose usage is in the counter at `now`. They lag [`Self::get_bounds`] by
    /// `margin`.
    pub fn get_counter_bounds(&self, now: UnixMicros) -> (UnixMicros, UnixMicros) {
        let (start, end) = self.get_bounds(now - self.margin);
        (start + self.margin, end + self.margin)
    }

    pub fn get_zone_name(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    /// Returns the first period boundary after `now`.
    pub fn get_end(&self, now: UnixMicros) -> UnixMicros {
        // Once set, both values only increase, and `cached_from` is written first and read last. A concurrent update
        // can therefore only narrow the cached range, and never make it wrong.
        let end = UnixMicros::from_micros(self.cached_end.load(Ordering::SeqCst));
        if now < end && now >= UnixMicros::from_micros(self.cached_from.load(Ordering::SeqCst)) {
            return end;
        }
        let computed_end = self.get_bounds(now).1;
        if computed_end > end {
            let advance_from =
                |from| (from == UnixMicros::NEVER.as_micros() || from < now.as_micros()).then_some(now.as_micros());
            let _ = self.cached_from.try_update(Ordering::SeqCst, Ordering::SeqCst, advance_from);
            self.cached_end.fetch_max(computed_end.as_micros(), Ordering::SeqCst);
        }
        computed_end
    }

    /// Returns the start and end of the period that contains `now`.
    pub fn get_bounds(&self, now: UnixMicros) -> (UnixMicros, UnixMicros) {
        self.compute_bounds(now).unwrap_or((now, UnixMicros::NEVER))
    }

    fn compute_bounds(&self, now: UnixMicros) -> Result<(UnixMicros, UnixMicros), jiff::Error> {
        let timestamp = Timestamp::from_microsecond(now.as_micros())?;
        let today = self.zone.to_datetime(timestamp).date();
        let get_day_start = |day: Date| self.zone.to_timestamp(day.into()).map(UnixMicros::from);
        match self.window {
            Window::Month => {
                let first_day = today.first_of_month();
                Ok((get_day_start(first_day)?, get_day_start(first_day.checked_add(1.month())?)?))
            }
            Window::Duration(duration) if duration % DAY == Micros::ZERO => {
                let day_count = duration / DAY;
                let elapsed_days = (today.duration_since(FIRST_MONDAY).as_hours() / 24).rem_euclid(day_count);
                let first_day = today.checked_sub(elapsed_days.days())?;
                Ok((get_day_start(first_day)?, get_day_start(first_day.checked_add(day_count.days())?)?))
            }
            Window::Duration(duration) => self.compute_wall_clock_bounds(timestamp, duration),
        }
    }

    /// Computes the bounds for a `duration` that is not a whole number of days. A boundary is an instant at which the
    /// local time is a multiple of `duration`, or at which a daylight saving transition skips such a multiple.
    fn compute_wall_clock_bounds(
        &self,
        timestamp: Timestamp,
        duration: Micros,
    ) -> Result<(UnixMicros, UnixMicros), jiff::Error> {
        let get_elapsed_in_period = |local_time: DateTime| {
            let since_epoch = local_time.duration_since(date(1970, 1, 1).into());
            Micros::from_micros(since_epoch.as_micros() as i64).rem_euclid(duration)
        };
        let now = UnixMicros::from(timestamp);
        let start = now - get_elapsed_in_period(self.zone.to_datetime(timestamp));
        let mut end = start + duration;
        if let Some(transition) = self.zone.following(timestamp).next()
            && UnixMicros::from(transition.timestamp()) <= end
        {
            let transition_at = UnixMicros::from(transition.timestamp());
            let previous_offset = self.zone.to_offset(timestamp);
            let offset_change: SignedDuration = transition.offset().duration_since(previous_offset);
            let elapsed_at_transition = get_elapsed_in_period(self.zone.to_datetime(transition.timestamp()));
            let is_boundary_skipped = transition_at + Micros::from_micros(offset_change.as_micros() as i64) >= end;
            end = if is_boundary_skipped || elapsed_at_transition == Micros::ZERO {
                transition_at
            } else {
                transition_at - elapsed_at_transition + duration
            };
        }
        Ok((start, end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ratelimit::HOUR;

    fn format_period_end(window: Window, zone: &str, now: &str) -> String {
        let period = Period::new(window, TimeZone::get(zone).unwrap());
        let end = period.get_end(UnixMicros::from(now.parse::<Timestamp>().unwrap()));
        end.to_timestamp().to_string()
    }

    #[test]
    fn periods_end_at_local_time_boundaries() {
        let (day, hour) = (Window::Duration(DAY), Window::Duration(HOUR));
        for (window, zone, now, expected) in [
            (day, "Europe/Berlin", "2027-03-27T23:30:00Z", "2027-03-28T22:00:00Z"),
            (day, "Europe/Berlin", "2027-10-30T22:00:00Z", "2027-10-31T23:00:00Z"),
            (hour, "Europe/Berlin", "2027-10-31T00:30:00Z", "2027-10-31T01:00:00Z"),
            (hour, "Asia/Kolkata", "2027-01-01T00:00:00Z", "2027-01-01T00:30:00Z"),
            (Window::Duration(6 * HOUR), "Europe/Berlin", "2027-03-27T23:30:00Z", "2027-03-28T04:00:00Z"),
            (Window::Duration(6 * HOUR), "Europe/Berlin", "2027-10-30T22:30:00Z", "2027-10-31T05:00:00Z"),
            (Window::Duration(7 * DAY), "UTC", "2027-01-06T12:00:00Z", "2027-01-11T00:00:00Z"),
            (Window::Month, "UTC", "2028-02-29T23:59:59Z", "2028-03-01T00:00:00Z"),
            (Window::Month, "America/New_York", "2027-01-01T03:00:00Z", "2027-01-01T05:00:00Z"),
        ] {
            assert_eq!(format_period_end(window, zone, now), expected, "{window} in {zone} at {now}");
        }
    }

    #[test]
    fn cached_end_is_not_used_for_an_earlier_period() {
        let period = Period::new(Window::Duration(HOUR), TimeZone::UTC);
        let boundary = UnixMicros::EPOCH + 5 * HOUR;
        assert_eq!(period.get_end(boundary + Micros::from_micros(1)), boundary + HOUR);
        assert_eq!(period.get_end(boundary - Micros::from_micros(1)), boundary);
        assert_eq!(period.get_end(boundary + Micros::from_micros(2)), boundary + HOUR);
    }
}
