//! The name under which the users of one table find each other.

use super::socket::this_user;
use crate::format::{ReadOptions, Source};

/// Raised when the messages or the names change, so that releases never misread each other.
const PROTOCOL: u32 = 1;

/// The same for the same bytes, however the file was reached. `None` if they come from no file.
pub(super) fn of(source: &Source, options: &ReadOptions) -> Option<String> {
    let files: Vec<_> = source.stamps.iter().map(ToString::to_string).collect();
    let rows = match source.as_plain() {
        Ok(plain) => format!("{} bytes from {}", plain.len, plain.offset),
        // Include everything that could change what a decoder produces.
        Err(_) => {
            let (version, layout) = (env!("CARGO_PKG_VERSION"), &source.layout);
            format!("{version} {layout:?} {:?} {options:?}", source.columns)
        }
    };
    let digest = fnv1a(format!("{files:?} {rows}").as_bytes());
    (!files.is_empty()).then(|| format!("hostgather/{PROTOCOL}/{}/{digest:032x}", this_user()))
}

/// Unlike the standard library's hash, it is the same in every build.
fn fnv1a(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62272e07bb014262b821756295c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    bytes.iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}
