//! The crate's enums, as numbers that never change.

use hostgather::{Bounds, DType, Operation, Residency, Route};

use crate::status::{Failure, HG_WRONG_DTYPE, Outcome};

/// The type of elements, in the host's byte order. In options, 0 leaves it to the library.
pub type hg_dtype = u32;
pub const HG_BOOL: hg_dtype = 1;
pub const HG_INT8: hg_dtype = 2;
pub const HG_INT16: hg_dtype = 3;
pub const HG_INT32: hg_dtype = 4;
pub const HG_INT64: hg_dtype = 5;
pub const HG_UINT8: hg_dtype = 6;
pub const HG_UINT16: hg_dtype = 7;
pub const HG_UINT32: hg_dtype = 8;
pub const HG_UINT64: hg_dtype = 9;
pub const HG_FLOAT16: hg_dtype = 10;
pub const HG_BFLOAT16: hg_dtype = 11;
pub const HG_FLOAT32: hg_dtype = 12;
pub const HG_FLOAT64: hg_dtype = 13;
pub const HG_COMPLEX64: hg_dtype = 14;
pub const HG_COMPLEX128: hg_dtype = 15;
pub const HG_FLOAT8_E4M3FN: hg_dtype = 16;
pub const HG_FLOAT8_E5M2: hg_dtype = 17;

const DTYPES: &[(hg_dtype, DType)] = &[
    (HG_BOOL, DType::Bool),
    (HG_INT8, DType::I8),
    (HG_INT16, DType::I16),
    (HG_INT32, DType::I32),
    (HG_INT64, DType::I64),
    (HG_UINT8, DType::U8),
    (HG_UINT16, DType::U16),
    (HG_UINT32, DType::U32),
    (HG_UINT64, DType::U64),
    (HG_FLOAT16, DType::F16),
    (HG_BFLOAT16, DType::BF16),
    (HG_FLOAT32, DType::F32),
    (HG_FLOAT64, DType::F64),
    (HG_COMPLEX64, DType::Complex64),
    (HG_COMPLEX128, DType::Complex128),
    (HG_FLOAT8_E4M3FN, DType::F8E4M3Fn),
    (HG_FLOAT8_E5M2, DType::F8E5M2),
];

/// What an id outside a table of N rows means.
pub type hg_bounds = u32;
/// Ids from -N to N-1 are valid, negative ones counting from the end. Any other is an error.
/// Pooling, adding and steps take this as HG_BOUNDS_STRICT.
pub const HG_BOUNDS_RAISE: hg_bounds = 0;
/// An id outside 0 to N-1 reads as a row of zeros and writes nothing.
pub const HG_BOUNDS_ZERO: hg_bounds = 1;
/// The row is the id modulo N, never negative.
pub const HG_BOUNDS_REMAINDER: hg_bounds = 2;
/// An id outside 0 to N-1 is an error.
pub const HG_BOUNDS_STRICT: hg_bounds = 3;

const BOUNDS: &[(hg_bounds, Bounds)] = &[
    (HG_BOUNDS_RAISE, Bounds::Raise),
    (HG_BOUNDS_ZERO, Bounds::Zero),
    (HG_BOUNDS_REMAINDER, Bounds::Remainder),
    (HG_BOUNDS_STRICT, Bounds::Strict),
];

/// How rows travel. Every route gives the same bytes.
pub type hg_route = u32;
/// The library chooses the route.
pub const HG_ROUTE_AUTO: hg_route = 0;
/// The CPU gathers, for the host.
pub const HG_ROUTE_CPU: hg_route = 1;
/// The device uses the table in place.
pub const HG_ROUTE_DIRECT: hg_route = 2;
/// The CPU gathers into pinned chunks, which are copied to the device.
pub const HG_ROUTE_STAGED: hg_route = 3;
/// The CPU gathers a share of the rows while the device reads the rest in place.
pub const HG_ROUTE_SPLIT: hg_route = 4;

const ROUTES: &[(hg_route, Option<Route>)] = &[
    (HG_ROUTE_AUTO, None),
    (HG_ROUTE_CPU, Some(Route::Cpu)),
    (HG_ROUTE_DIRECT, Some(Route::Direct)),
    (HG_ROUTE_STAGED, Some(Route::Staged)),
    (HG_ROUTE_SPLIT, Some(Route::Split)),
];

/// Where the rows of a file live once it is open.
pub type hg_residency = u32;
/// Whichever suits the file, the memory and the device.
pub const HG_RESIDENCY_AUTO: hg_residency = 0;
/// The file's own pages.
pub const HG_RESIDENCY_MAP: hg_residency = 1;
/// Read once into writable memory that the library owns.
pub const HG_RESIDENCY_LOAD: hg_residency = 2;
/// Loaded, read-only, and one copy for all of a user's processes that open the file.
pub const HG_RESIDENCY_SHARED: hg_residency = 3;
/// Left on disk, behind a row cache.
pub const HG_RESIDENCY_DISK: hg_residency = 4;

const RESIDENCIES: &[(hg_residency, Residency)] = &[
    (HG_RESIDENCY_AUTO, Residency::Auto),
    (HG_RESIDENCY_MAP, Residency::Map),
    (HG_RESIDENCY_LOAD, Residency::Load),
    (HG_RESIDENCY_SHARED, Residency::Shared),
    (HG_RESIDENCY_DISK, Residency::Disk),
];

/// A set of the things that a device may do itself, as bits.
pub type hg_operations = u32;
pub const HG_OPERATION_GATHER: hg_operations = 1;
pub const HG_OPERATION_CONVERT: hg_operations = 2;
pub const HG_OPERATION_ORDER: hg_operations = 4;
pub const HG_OPERATION_CACHE: hg_operations = 8;
pub const HG_OPERATION_WRITE: hg_operations = 16;
pub const HG_OPERATION_INDEX_ADD: hg_operations = 32;
pub const HG_OPERATION_POOL: hg_operations = 64;
pub const HG_OPERATION_STEP: hg_operations = 128;

const OPERATIONS: &[(hg_operations, Operation)] = &[
    (HG_OPERATION_GATHER, Operation::Gather),
    (HG_OPERATION_CONVERT, Operation::Convert),
    (HG_OPERATION_ORDER, Operation::Order),
    (HG_OPERATION_CACHE, Operation::Cache),
    (HG_OPERATION_WRITE, Operation::Write),
    (HG_OPERATION_INDEX_ADD, Operation::IndexAdd),
    (HG_OPERATION_POOL, Operation::Pool),
    (HG_OPERATION_STEP, Operation::Step),
];

fn meaning<T: Copy>(codes: &[(u32, T)], code: u32, of: &str) -> Outcome<T> {
    let known = codes.iter().find(|(known, _)| *known == code);
    known.map(|(_, value)| *value).ok_or_else(|| Failure::invalid(format!("{code} is no {of}")))
}

fn code<T: PartialEq>(codes: &[(u32, T)], value: T) -> u32 {
    codes.iter().find(|(_, known)| *known == value).map_or(0, |(code, _)| *code)
}

pub(crate) fn dtype(code: hg_dtype) -> Outcome<DType> {
    meaning(DTYPES, code, "")
        .map_err(|_| Failure::new(HG_WRONG_DTYPE, format!("{code} is no hg_dtype")))
}

pub(crate) fn optional_dtype(code: hg_dtype) -> Outcome<Option<DType>> {
    (code != 0).then(|| dtype(code)).transpose()
}

pub(crate) fn of_dtype(dtype: DType) -> hg_dtype {
    code(DTYPES, dtype)
}

pub(crate) fn bounds(code: hg_bounds) -> Outcome<Bounds> {
    meaning(BOUNDS, code, "hg_bounds")
}

pub(crate) fn route(code: hg_route) -> Outcome<Option<Route>> {
    meaning(ROUTES, code, "hg_route")
}

pub(crate) fn of_route(route: Route) -> hg_route {
    code(ROUTES, Some(route))
}

pub(crate) fn residency(code: hg_residency) -> Outcome<Residency> {
    meaning(RESIDENCIES, code, "hg_residency")
}

pub(crate) fn of_operations(operations: &[Operation]) -> hg_operations {
    operations.iter().fold(0, |set, &operation| set | code(OPERATIONS, operation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_that_the_crate_has_has_a_code() {
        assert!(DType::ALL.iter().all(|&known| dtype(of_dtype(known)).ok() == Some(known)));
        assert_eq!(of_operations(Operation::ALL).count_ones() as usize, Operation::ALL.len());
    }
}
