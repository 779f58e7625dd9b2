//! Finds the method overrides in a form or JSON body while it streams, in constant memory.

mod decompressor;
mod json;
mod multipart;
mod scanner;
mod url_encoded;

pub(super) use self::scanner::FormScanner;
