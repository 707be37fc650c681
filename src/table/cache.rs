//! Giving a table a cache of its hot rows on a device.

use super::UnifiedTensor;
use super::device_cache::refill_caches;
use super::hot_rows::{self, Allotment, Scores};
use crate::Result;
use crate::backend::{ArrayRef, Device, Operation};

impl UnifiedTensor {
    /// Keeps the rows with the highest `scores` in `device`'s memory, in at most `nbytes`, and
    /// returns how many that is. Gathers then read only the other rows across the link.
    ///
    /// `scores` has a number for each row, such as its degree or its count in a sample epoch. Ties
    /// go to the lower row, and with no scores the first rows are kept. The cache's index takes a
    /// quarter of a byte for each row of the table out of the budget. Calling this again replaces
    /// the cache, so a budget of 0 removes it. The host's table is neither copied nor reordered.
    ///
    /// Writes through this library update every cache of the same bytes. After any other write,
    /// call [`refresh`](Self::refresh).
    ///
    /// The host has no cache, nor has a device that cannot read the table in place; for them this
    /// returns 0.
    ///
    /// ```
    /// use hostgather::{Device, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 3.], &[3])?);
    /// let degrees = [5, 90, 2];
    /// let cached = table.cache(Device::CPU, 1 << 20, Some((&degrees).into()))?;
    /// assert_eq!(cached, 0); // A GPU would keep all three.
    /// table.refresh()?;
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`WrongDType`](crate::Error::WrongDType) unless the scores are integers, booleans,
    ///   `float32` or `float64`.
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) unless they are contiguous, one for
    ///   each row, and none is NaN; or if a graph has captured the table.
    /// - [`OutOfMemory`](crate::Error::OutOfMemory) if the device has no room. The old cache is
    ///   gone then.
    pub fn cache(
        &self,
        device: Device,
        nbytes: usize,
        scores: Option<ArrayRef<'_>>,
    ) -> Result<usize> {
        let scores = scores.as_ref().map(|scores| Scores::new(scores, self.len())).transpose()?;
        if device.is_cpu() {
            return Ok(0);
        }
        let state = self.state_on(device)?;
        let Some(mapped) = state.mapped_for(Operation::Cache, None)? else {
            return Ok(0);
        };
        let allotment = Allotment::within(nbytes, self.len(), self.stored.layout().row_bytes());
        let choose = |space: Allotment| hot_rows::choose(self.len(), space.rows, scores.as_ref());
        mapped.replace_cache(allotment.zip(allotment.map(choose).transpose()?))?;
        Ok(allotment.map_or(0, |space| space.rows))
    }

    /// Reads the cached rows again, on every device and for every tensor that wraps the same bytes.
    /// It is needed after a write that did not go through this library, or came from another process.
    /// A table on disk empties its cache, and loaders gather the batches that they hold again.
    ///
    /// See the example on [`cache`](Self::cache).
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if a device fails to read its rows again.
    pub fn refresh(&self) -> Result<()> {
        if let Some(table) = self.stored.on_disk() {
            table.refresh();
        }
        self.count_write();
        self.stored.in_memory().map_or(Ok(()), |table| refill_caches(&table.span()))
    }

    /// How many of `ids` name a row that is cached on `device`. A negative one counts from the end.
    pub(crate) fn count_cached(&self, device: Device, ids: &[i64]) -> usize {
        let states = self.states();
        let state = states.iter().find(|state| state.device() == device);
        let Some(index) = state.and_then(|state| state.mapped()?.cache_index()) else { return 0 };
        let rows = ids.iter().map(|&id| if id < 0 { id + self.len() as i64 } else { id } as usize);
        rows.filter(|&row| hot_rows::is_cached(&index, row)).count()
    }

    /// The budget that caches every row. `None` as for [`cache_cost`](Self::cache_cost).
    pub(crate) fn whole_cache_bytes(&self) -> Option<usize> {
        self.cache_cost().map(|(overhead, row_bytes)| overhead + self.len() * row_bytes)
    }

    /// The bytes that a cache takes before its first row, and for each row. `None` if the table
    /// always reaches devices through the CPU.
    pub(crate) fn cache_cost(&self) -> Option<(usize, usize)> {
        let row_bytes = self.stored.layout().row_bytes();
        self.stored.why_staged().is_none().then(|| (Allotment::overhead(self.len()), row_bytes))
    }
}
