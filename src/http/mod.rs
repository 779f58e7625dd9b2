//! HTTP messages, connections and path matching, with no tollgate policy.

mod address;
mod frame;
pub mod h1;
mod headers;
mod override_names;
pub mod router;

pub use self::address::{Address, find_client_address, parse_network};
pub use self::frame::Frame;
pub use self::headers::{
    HeaderBlock, is_hop_by_hop, is_one_of, is_rate_limit_header, is_same_cgi_name, split_list, starts_with_ignore_case,
};
pub use self::override_names::{MAX_OVERRIDE_LENGTH, is_override_header, is_override_parameter};
