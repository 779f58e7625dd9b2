//! HTTP/1.1 connections, message framing and timeouts.

mod body_reader;
mod chunked;
mod connection;
mod framing;
mod null_stream;
mod timer;
mod write_buffer;

pub use self::body_reader::BodyReader;
pub use self::connection::{BufferedConnection, Head, Transport};
pub use self::framing::Framing;
pub use self::null_stream::create_null_stream;
pub use self::timer::Timer;
