//! Vendor profiles: what tollgate knows about the API that an upstream's `preset` selects. No I/O.
//!
//! To add a vendor, add a `Preset` variant and implement [`UpstreamProfile`] for it.

pub mod airtable;
mod vendor;

pub use self::vendor::UpstreamProfile;
use crate::config::{Preset, Upstream};

/// Returns the profile that the upstream's `preset` selects, or `None` for a generic HTTP API.
pub fn get_profile(upstream: &Upstream) -> Option<&'static dyn UpstreamProfile> {
    upstream.preset.map(|preset| match preset {
        Preset::Airtable => &airtable::AirtableProfile as &dyn UpstreamProfile,
    })
}
