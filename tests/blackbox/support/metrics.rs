//! Reads a scrape in Prometheus's text format.

pub struct Metrics {
    pub text: String,
}

impl Metrics {
    /// The sum over the series of `name` that carry all of `labels`, or `None` if there are none.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let is_selected = |series: &str| {
            let (actual, suffix) = series.split_once('{').unwrap_or((series, ""));
            let suffix = format!(",{suffix}");
            let has_label = |(label, value): &(&str, &str)| suffix.contains(&format!(",{label}=\"{value}\""));
            actual == name && labels.iter().all(has_label)
        };
        (self.samples())
            .filter_map(|(series, value)| is_selected(series).then_some(value))
            .reduce(|sum, value| sum + value)
    }

    /// Like [`Self::get`], for a counter, which may be absent until it first counts.
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        self.get(name, labels).unwrap_or_default() as u64
    }

    /// Each series, written with its labels, and its value.
    pub fn samples(&self) -> impl Iterator<Item = (&str, f64)> {
        (self.text.lines())
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.rsplit_once(' '))
            .map(|(series, value)| (series, value.parse().expect("a sample's value")))
    }
}
