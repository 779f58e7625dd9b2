//! Reads the repository's pages and examples.

use std::fs;

use crate::support::tools::get_repository_path;

pub fn read_repository_file(path: &str) -> String {
    fs::read_to_string(get_repository_path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Lists the files in the root directory, `docs/` and `examples/` that end in one of `suffixes`.
pub fn list_files_with_suffix(suffixes: &[&str]) -> Vec<String> {
    let (mut directories, mut files) = (vec![String::new()], Vec::new());
    while let Some(directory) = directories.pop() {
        for entry in
            fs::read_dir(get_repository_path(&directory)).expect("a directory").map(|entry| entry.expect("an entry"))
        {
            let path = format!("{directory}{}", entry.file_name().display());
            if !entry.path().is_dir() {
                files.push(path);
            } else if !directory.is_empty() || path == "docs" || path == "examples" {
                directories.push(path + "/");
            }
        }
    }
    files.retain(|path| suffixes.iter().any(|suffix| path.ends_with(suffix)));
    files.sort();
    files
}

/// Each fenced block in `language`, with the number of the line that opens it.
pub fn find_fenced_blocks(page: &str, language: &str) -> Vec<(usize, String)> {
    let (mut lines, mut blocks) = (page.lines().zip(1..), Vec::new());
    while let Some((line, number)) = lines.next() {
        if let Some(block_language) = line.trim().strip_prefix("```") {
            let block = lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```");
            let text = block.flat_map(|line| [line, "\n"]).collect();
            if block_language == language {
                blocks.push((number, text));
            }
        }
    }
    blocks
}
