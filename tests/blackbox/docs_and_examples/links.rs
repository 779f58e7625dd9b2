//! Links and metric names in the docs are valid, and the README links to every page.

use std::fs;

use super::files::{list_files_with_suffix, read_repository_file};
use crate::support::tools::get_repository_path;

#[test]
fn every_relative_link_resolves() {
    let mut broken = Vec::new();
    for page in list_files_with_suffix(&[".md"]) {
        for link in find_links(&read_repository_file(&page)) {
            let (path, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let page_path = get_repository_path(&page);
            let target = if path.is_empty() { page_path } else { page_path.with_file_name(path) };
            let has_heading = |text: String| find_anchors(&text).iter().any(|candidate| candidate == anchor);
            if !target.exists() || !(anchor.is_empty() || fs::read_to_string(&target).is_ok_and(has_heading)) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn readme_links_every_page() {
    let linked = find_links(&read_repository_file("README.md"));
    let mut pages = list_files_with_suffix(&[".md"]);
    pages.retain(|page| page.starts_with("docs/") && !linked.contains(page));
    assert!(pages.is_empty(), "{pages:?}");
}

#[test]
fn every_metric_named_in_docs_is_in_metrics_page() {
    let list = read_repository_file("docs/metrics.md");
    for page in list_files_with_suffix(&[".md"]) {
        for word in
            read_repository_file(&page).split(|character: char| !character.is_alphanumeric() && character != '_')
        {
            let is_metric = word.strip_prefix("tollgate_").is_some_and(|rest| !rest.is_empty());
            assert!(!is_metric || list.contains(&format!("\n| `{word}` |")), "{page} names {word}");
        }
    }
}

fn find_links(page: &str) -> Vec<String> {
    let targets =
        get_prose_lines(page).flat_map(|line| line.split("](").skip(1)).filter_map(|rest| rest.split(')').next());
    targets.filter(|target| !target.contains(':')).map(str::to_owned).collect()
}

/// The headings' ids, as GitHub makes them.
fn find_anchors(page: &str) -> Vec<String> {
    let to_anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|character: char| !character.is_alphanumeric() && !"-_".contains(character), "")
    };
    get_prose_lines(page).filter(|line| line.starts_with('#')).map(to_anchor).collect()
}

/// The lines outside fenced blocks.
fn get_prose_lines(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}
