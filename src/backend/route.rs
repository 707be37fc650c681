//! Who moves the rows.

use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Result};

/// How rows get from the table to where they are wanted. Every route gives the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The CPU gathers them, for the host.
    Cpu,
    /// A kernel on the device reads the pinned table in place.
    Direct,
    /// The CPU gathers them into pinned chunks, and each is copied while the next is gathered.
    Staged,
    /// The CPU gathers a share of them while a kernel reads the rest in place. The share is measured,
    /// unless a [`Plan`](super::Plan) gives it.
    ///
    /// It is for reads: a write, a captured graph and a back end that cannot share take the direct
    /// route in its place, and a table that cannot be pinned is staged.
    Split,
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "direct" => Ok(Self::Direct),
            "split" => Ok(Self::Split),
            "staged" => Ok(Self::Staged),
            _ => Err(invalid!(
                "route must be \"cpu\", \"direct\", \"split\" or \"staged\", not {text:?}"
            )),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Direct => "direct",
            Self::Staged => "staged",
            Self::Split => "split",
        })
    }
}
