//! safetensors: a JSON header, then plain tensors.

use safetensors::tensor::{Dtype, Metadata};

use super::{Container, Input, ReadOptions, Source, choose};
use crate::{DType, Layout, Result};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The format has no magic number, so this looks for a length followed by JSON.
pub(super) fn matches(head: &[u8], input: &Input) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', b'"', b' '..=b'~', ..])
        || input.has_extension(&["safetensors"]) && !head.starts_with(super::LFS_POINTER)
}

pub(super) struct Safetensors {
    input: Input,
    metadata: Metadata,
    data_start: u64,
}

impl Safetensors {
    pub(super) fn open(input: Input) -> Result<Self> {
        let mut len = [0; 8];
        input.read_at(0, &mut len)?;
        let len = u64::from_le_bytes(len);
        if len > MOST_HEADER_BYTES {
            let reason =
                format!("its header of {len} bytes is over the limit, {MOST_HEADER_BYTES}");
            return Err(input.damaged(reason));
        }
        let metadata: Metadata = serde_json::from_slice(&input.bytes(8, len as usize)?)
            .map_err(|error| input.damaged(format!("in the safetensors header: {error}")))?;
        input.check_holds(8 + len, metadata.data_len() as u64)?;
        Ok(Self { input, metadata, data_start: 8 + len })
    }
}

impl Container for Safetensors {
    fn format(&self) -> &'static str {
        "safetensors"
    }

    fn keys(&self) -> Vec<String> {
        let mut keys = self.metadata.offset_keys();
        keys.sort();
        keys
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let keys = self.keys();
        let key = &keys[choose(self.input.path(), &keys, options.key.as_deref())?];
        let tensor = self.metadata.info(key).expect("the key is the header's own");
        let refuse = |reason| self.input.damaged(format!("tensor {key:?}: {reason}"));
        let dtype = match tensor.dtype {
            Dtype::BOOL => DType::Bool,
            Dtype::F8_E4M3 => DType::F8E4M3Fn,
            Dtype::F8_E5M2 => DType::F8E5M2,
            // The other names are our short ones, in capitals.
            other => (other.to_string().to_lowercase().parse())
                .map_err(|_| refuse(format!("dtype {other} is not supported")))?,
        };
        let layout =
            Layout::new(&tensor.shape, dtype).map_err(|error| refuse(error.to_string()))?;
        Source::plain(&self.input, self.data_start + tensor.data_offsets.0 as u64, layout)
    }
}
