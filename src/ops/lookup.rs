//! Gathering by raw id.

use crate::Result;
use crate::backend::Array;
use crate::error::invalid;
use crate::ids::RawIds;
use crate::submit::GatherOptions;
use crate::table::UnifiedTensor;
use crate::tensor::Bounds;

impl UnifiedTensor {
    /// The rows that raw ids name, on the device where the ids are. The map is on the host, so ids
    /// on a device are first copied there, which waits for their stream.
    ///
    /// ```
    /// use hostgather::{HostTensor, IdMap, UnifiedTensor};
    ///
    /// let prices = UnifiedTensor::from(HostTensor::from_vec(vec![2.5f32, 4.0], &[2])?);
    /// let prices = prices.with_id_map(IdMap::new(&["tea", "jam"])?)?;
    /// assert_eq!(prices.lookup(&["jam"])?.as_slice::<f32>()?, [4.0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the table has no map. Those of
    /// [`IdMap::to_rows`](crate::IdMap::to_rows), such as [`UnknownId`](crate::Error::UnknownId),
    /// come at once on any device. Then those of [`gather`](Self::gather).
    pub fn lookup<'a>(&self, raw: impl Into<RawIds<'a>>) -> Result<Array> {
        self.lookup_with(raw, &GatherOptions::new())
    }

    /// Like [`lookup`](Self::lookup), with options. With [`Bounds::Zero`], an unknown id gives a
    /// row of zeros.
    ///
    /// ```
    /// use hostgather::{Bounds, GatherOptions, HostTensor, IdMap, UnifiedTensor};
    ///
    /// let prices = UnifiedTensor::from(HostTensor::from_vec(vec![2.5f32], &[1])?);
    /// let prices = prices.with_id_map(IdMap::new(&["tea"])?)?;
    /// let rows = prices.lookup_with(&["tea", "jam"], &GatherOptions::new().bounds(Bounds::Zero))?;
    /// assert_eq!(rows.as_slice::<f32>()?, [2.5, 0.0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`lookup`](Self::lookup) and [`gather_with`](Self::gather_with), and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for [`Bounds::Remainder`].
    pub fn lookup_with<'a>(
        &self,
        raw: impl Into<RawIds<'a>>,
        options: &GatherOptions,
    ) -> Result<Array> {
        let raw = raw.into();
        let options = options.clone().device(options.device.unwrap_or(raw.device()));
        self.gather_with(&self.rows_of(raw, &options)?, &options)
    }

    /// Turns raw ids into row numbers as a lookup with `options` would. For bindings, which then
    /// gather into their own memory.
    #[doc(hidden)]
    pub fn rows_of(&self, raw: RawIds<'_>, options: &GatherOptions) -> Result<Array> {
        let Some(id_map) = self.id_map() else {
            return Err(invalid!("the table has no raw ids; give it an id column or an id map"));
        };
        let default = match options.bounds {
            Bounds::Raise | Bounds::Strict => None,
            Bounds::Zero => Some(-1),
            Bounds::Remainder => return Err(invalid!("an unknown raw id has no remainder")),
        };
        id_map.to_rows_after(raw, default, options.stream.as_ref())
    }
}
