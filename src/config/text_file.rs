//! Reads the text files that operators write: the config, secrets, PEM files and CSV imports.

use std::path::{Path, PathBuf};

/// Far above the size of a config with 100,000 keys.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {error}", path.display())]
    Io { path: PathBuf, error: std::io::Error },
    #[error("cannot read {}: it is larger than {} MiB", path.display(), MAX_FILE_BYTES >> 20)]
    TooLarge { path: PathBuf },
    #[error("cannot read {}: line {line_number} is not UTF-8; save the file as UTF-8", path.display())]
    InvalidEncoding { path: PathBuf, line_number: usize },
}

/// Reads a file in UTF-8, or in UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<String, ReadError> {
    if path.metadata().is_ok_and(|metadata| metadata.len() > MAX_FILE_BYTES) {
        return Err(ReadError::TooLarge { path: path.into() });
    }
    let bytes = std::fs::read(path).map_err(|error| ReadError::Io { path: path.into(), error })?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    if has_errors {
        let line_number = text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
        return Err(ReadError::InvalidEncoding { path: path.into(), line_number });
    }
    Ok(text.into_owned())
}
