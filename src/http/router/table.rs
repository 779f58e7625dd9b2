//! Finds a request's route, and detects paths whose route depends on how a server normalizes them.

use ahash::AHashMap;
use http::Method;
use smallvec::SmallVec;

use super::normalize::{self, Normalization, Segments};
use super::pattern::{Pattern, Segment};

#[derive(Debug, Default)]
pub struct Router {
    patterns: Vec<Pattern>,
    /// The trie of the patterns as configured.
    raw_root: Node,
    /// The trie of the normalized patterns.
    normalized_root: Node,
    /// Whether normalization changes any pattern.
    has_unnormalized_pattern: bool,
    /// Whether any route lists its methods.
    has_method_lists: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteMatch {
    /// The route's index, in insertion order.
    Route(usize),
    None,
    Ambiguous,
}

/// The methods that a route accepts. An empty list accepts all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Methods(pub Vec<Method>);

impl Methods {
    pub fn allows_method(&self, method: &Method) -> bool {
        self.0.is_empty() || self.0.contains(method) || (method == Method::HEAD && self.0.contains(&Method::GET))
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        if self.0.is_empty() || other.0.is_empty() {
            return self == other;
        }
        self.0.iter().any(|method| other.allows_method(method))
            || other.0.iter().any(|method| self.allows_method(method))
    }
}

#[derive(Debug, Default)]
struct Node {
    literal: AHashMap<String, Node>,
    named: Option<Box<Node>>,
    /// The routes whose pattern ends here, by priority: exact before prefix, then listed methods before all methods.
    entries: Vec<RouteEntry>,
}

#[derive(Clone, Debug)]
struct RouteEntry {
    route: usize,
    exact: bool,
    methods: Methods,
}

impl Router {
    /// Adds a route at the next index. The error is the index of a route that matches the same requests.
    pub fn insert(&mut self, pattern: &Pattern, exact: bool, methods: &Methods) -> Result<(), usize> {
        let entry = RouteEntry { route: self.patterns.len(), exact, methods: methods.clone() };
        self.patterns.push(pattern.clone());
        self.has_method_lists |= !methods.0.is_empty();
        self.has_unnormalized_pattern |= !normalize::is_plain(&pattern.to_string());
        self.normalized_root.insert(pattern, normalize::normalize_segment, entry.clone())?;
        self.raw_root.insert(pattern, str::to_owned, entry)
    }

    pub fn select(&self, method: &Method, path: &str) -> RouteMatch {
        let segments: SmallVec<&str, 8> = normalize::split_path(path).collect();
        if segments.iter().any(|segment| normalize::is_dot_segment(segment)) {
            return RouteMatch::Ambiguous;
        }
        let route = self.raw_root.find_route(&segments, method);
        let has_only_root = self.raw_root.literal.is_empty()
            && self.raw_root.named.is_none()
            && self.raw_root.entries.iter().all(|entry| !entry.exact);
        if !has_only_root && !self.is_normalized(path, &segments) && self.is_ambiguous(path, method, route) {
            return RouteMatch::Ambiguous;
        }
        let selection = route.map_or(RouteMatch::None, RouteMatch::Route);
        match convert_to_upper_case(method) {
            Some(method) if self.select(&method, path) != selection => RouteMatch::Ambiguous,
            _ => selection,
        }
    }

    /// Returns false only if every method selects the same route for `path`.
    pub fn is_method_dependent(&self, path: &str) -> bool {
        self.has_method_lists && {
            let segments: SmallVec<&str, 8> = normalize::split_path(path).collect();
            !self.is_normalized(path, &segments) || self.raw_root.has_method_list(&segments)
        }
    }

    /// Returns true if normalization changes neither `path` nor any pattern.
    fn is_normalized(&self, path: &str, segments: &[&str]) -> bool {
        !self.has_unnormalized_pattern && normalize::is_plain(path) && !segments.contains(&"")
    }

    /// Returns true if any normalization of `path` selects a route other than `route`.
    fn is_ambiguous(&self, path: &str, method: &Method, route: Option<usize>) -> bool {
        let allows_escaped_slash = |index| route.is_some_and(|route| self.patterns[route].allows_escaped_slash(index));
        Normalization::list_variants(path).any(|variant| {
            let mut normalized = Segments::new();
            for (index, segment) in normalize::split_path(path).enumerate() {
                let splits_escaped_slash =
                    variant.splits_escaped_slash && segment.contains('%') && !allows_escaped_slash(index);
                Normalization { splits_escaped_slash, ..variant }.append_segments(segment, &mut normalized);
            }
            self.normalized_root.find_route(&normalized, method) != route
        })
    }
}

/// Returns `method` in upper case if that differs, because some servers ignore the letter case of a method.
fn convert_to_upper_case(method: &Method) -> Option<Method> {
    let name = Some(method.as_str()).filter(|name| name.bytes().any(|byte| byte.is_ascii_lowercase()))?;
    name.to_ascii_uppercase().parse().ok()
}

impl Node {
    fn insert(&mut self, pattern: &Pattern, build_key: fn(&str) -> String, entry: RouteEntry) -> Result<(), usize> {
        let node = pattern.segments.iter().fold(self, |node, segment| match segment {
            Segment::Literal(text) => node.literal.entry(build_key(text)).or_default(),
            Segment::Named(_) => node.named.get_or_insert_default(),
        });
        let is_conflict =
            |other: &&RouteEntry| other.exact == entry.exact && other.methods.conflicts_with(&entry.methods);
        if let Some(other) = node.entries.iter().find(is_conflict) {
            return Err(other.route);
        }
        node.entries.push(entry);
        node.entries.sort_by_key(|entry| (!entry.exact, entry.methods.0.is_empty()));
        Ok(())
    }

    /// Returns true if a route with a method list matches a prefix of `segments`.
    fn has_method_list(&self, segments: &[&str]) -> bool {
        self.entries.iter().any(|entry| !entry.methods.0.is_empty())
            || segments.split_first().is_some_and(|(segment, remaining)| {
                let mut children = self.literal.get(*segment).into_iter().chain(self.named.as_deref());
                children.any(|child| child.has_method_list(remaining))
            })
    }

    fn find_route(&self, segments: &[impl AsRef<str>], method: &Method) -> Option<usize> {
        self.find_longest_match(segments, method).map(|(_, route)| route)
    }

    /// Returns the unmatched segment count and the index of the longest matching route. A literal wins a tie.
    fn find_longest_match(&self, remaining: &[impl AsRef<str>], method: &Method) -> Option<(usize, usize)> {
        let child_match = remaining.split_first().and_then(|(segment, remaining)| {
            let segment = segment.as_ref();
            let named = self.named.as_deref().filter(|_| !segment.is_empty());
            let children = self.literal.get(segment).into_iter().chain(named);
            children
                .filter_map(|child| child.find_longest_match(remaining, method))
                .min_by_key(|&(unmatched_count, _)| unmatched_count)
        });
        child_match.or_else(|| {
            let is_match =
                |entry: &&RouteEntry| (!entry.exact || remaining.is_empty()) && entry.methods.allows_method(method);
            self.entries.iter().find(is_match).map(|entry| (remaining.len(), entry.route))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::build_proptest_config;

    const ROUTES: [&str; 7] = ["/", "/admin", "/admin/open", "/v0/{base}/{table}", "/t/A%2FB", "/u/{id}", "/u/me"];

    fn select_route(path: &str) -> Option<&'static str> {
        let mut table = Router::default();
        for route in ROUTES {
            table.insert(&route.parse().unwrap(), false, &Methods::default()).unwrap();
        }
        match table.select(&Method::GET, path) {
            RouteMatch::Route(index) => Some(ROUTES[index]),
            _ => None,
        }
    }

    #[test]
    fn longest_match_of_whole_segments_wins() {
        for (path, route) in [
            ("/", "/"),
            ("/administrator", "/"),
            ("/admin/", "/admin"),
            ("/admin/X%20y//z;v=1", "/admin"),
            ("/admin/open/1", "/admin/open"),
            ("/v0/appX/A%2FB/rec1", "/v0/{base}/{table}"),
            ("/t/A%2FB", "/t/A%2FB"),
            ("/u/me", "/u/me"),
            ("/u/you", "/u/{id}"),
        ] {
            assert_eq!(select_route(path), Some(route), "{path}");
        }
    }

    #[test]
    fn ambiguous_path_selects_no_route() {
        for path in [
            "/x/../admin",
            "/x/%2e%2E/admin",
            "/x/..;a/admin",
            "/x\\..\\admin",
            "/v0/appX/a%2F..%2Fb",
            "/.",
            "//admin",
            "/Admin",
            "/%61dmin",
            "/admin;x",
            "/;x/admin",
            "/admin%2Fopen",
            "/admin\\open",
            "/admin//open",
            "/t/a%2fb",
            "/u/ME",
            "/u/m%65",
        ] {
            assert_eq!(select_route(path), None, "{path}");
        }
    }

    #[test]
    fn methods_and_exact_restrict_route() {
        let mut table = Router::default();
        let get = Methods(vec![Method::GET]);
        let path = "/a".parse().unwrap();
        table.insert(&path, false, &Methods::default()).unwrap();
        table.insert(&path, true, &get).unwrap();
        assert_eq!(table.select(&Method::HEAD, "/a/"), RouteMatch::Route(1));
        assert_eq!(table.select(&Method::GET, "/a/b"), RouteMatch::Route(0));
        assert_eq!(table.select(&Method::POST, "/a"), RouteMatch::Route(0));
        assert_eq!(table.select(&Method::GET, "/b"), RouteMatch::None);
        assert_eq!(table.insert(&"/A".parse().unwrap(), true, &get), Err(1));
    }

    #[test]
    fn only_paths_below_method_list_are_method_dependent() {
        let mut router = Router::default();
        router.insert(&Pattern::root(), false, &Methods::default()).unwrap();
        assert!(!router.is_method_dependent("/A"));
        router.insert(&"/a/{id}".parse().unwrap(), false, &Methods(vec![Method::DELETE])).unwrap();
        for (path, expected) in [("/a/1", true), ("/a/1/b", true), ("/A/1", true), ("/a", false), ("/b/1", false)] {
            assert_eq!(router.is_method_dependent(path), expected, "{path}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(1024))]

        #[test]
        fn equivalent_path_never_selects_another_route(
            path in "(/|//|/;x/|/%2F)(a|A|%61|%41)d(m|M|%6[dD])in(;x|%3Bx|)(/|//|\\\\|%2[fF]|%5C)(o|O|%6F)pen(;y|)(/|/x|%2Fx|)",
        ) {
            prop_assert!(matches!(select_route(&path), None | Some("/admin/open")));
        }

        #[test]
        fn selection_never_panics(path in "/[/.%;\\\\a-fA-F0-9é]{0,24}") {
            prop_assert!(select_route(&path).is_none() || !path.split('/').any(|segment| segment == ".."));
        }
    }
}
