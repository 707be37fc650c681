//! Back ends in shared libraries. `tests/suites/backends` runs the conformance suite on the example.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};

use hostgather::{
    Algorithm, Bags, DType, Device, Error, GatherOptions, HostTensor, Hyperparameters, Operation,
    Optimizer, Route, Stream, UnifiedTensor, WriteOptions,
};

use crate::support::{EXAMPLE, assert_refused, compile, counting_table, on};

fn load(path: &Path) -> hostgather::Result<String> {
    // SAFETY: the libraries are the tests' own, and those that break the contract are refused.
    unsafe { hostgather::load_backend(path) }
}

/// The example back end, with a C statement applied to its `table`.
fn variant(name: &str, change: &str) -> PathBuf {
    let defines = [format!("-DNAME=\"{name}\""), format!("-DCHANGE={change}")];
    compile("tests/rust/backends/variant.c", name, &[&defines[0], &defines[1]])
}

fn device_of(library: &Path) -> Device {
    format!("{}:1", load(library).unwrap()).parse().unwrap()
}

fn symbol<T: Copy>(library: &Path, name: &str) -> T {
    // SAFETY: each caller names the symbol's type, and the library is already loaded for good.
    unsafe { *libloading::Library::new(library).unwrap().get::<T>(name).unwrap() }
}

#[test]
fn its_gather_is_the_one_called_and_what_it_lacks_falls_back() {
    let library = variant("counted", "");
    assert_refused("counted:1".parse::<Device>(), "unknown device");
    let (device, gathers) =
        (device_of(&library), symbol::<extern "C" fn() -> u64>(&library, "example_gathers"));
    assert_refused("uncounted".parse::<Device>(), "counted[:N]");

    let table = UnifiedTensor::new(counting_table(4, 1), device).unwrap();
    let (ids, rows) = (on(device, &[3, 1]), on(device, &[30u32, 10]));
    let direct = WriteOptions::new().route(Route::Direct);
    assert_refused(table.write_with(&ids, &rows, &direct), "counted:1");
    assert_refused(table.index_add_with(&ids, &rows, &direct), "index_add");
    table.write(&ids, &rows).unwrap();
    assert_eq!(table.info().mappings[0].declined, [Operation::Write]);
    assert_eq!(gathers(), 0);
    assert_eq!(table.gather(&ids).unwrap().to_vec::<u32>().unwrap(), [30, 10]);
    assert_eq!(gathers(), 1);
}

#[test]
fn a_shorter_table_has_only_memory_and_a_longer_one_works() {
    let short = device_of(&variant("short", "table.size = offsetof(hg_backend, error_message)"));
    let long = device_of(&variant("long", "table.size += 64"));
    for (device, route) in [(short, Route::Staged), (long, Route::Direct)] {
        let table = UnifiedTensor::new(counting_table(4, 1), device).unwrap();
        assert_eq!(table.gather(&on(device, &[-1])).unwrap().to_vec::<u32>().unwrap(), [3]);
        assert_eq!(table.info().mappings[0].route, route);
    }
    let options = GatherOptions::new().device(short).route(Route::Direct);
    let refusal =
        UnifiedTensor::from(counting_table(1, 1)).gather_with(&[0], &options).unwrap_err();
    assert!(
        ["short:1", "gather"].iter().all(|word| refusal.to_string().contains(word)),
        "{refusal}"
    );
}

#[test]
fn every_optional_function_is_called_with_its_own_handles() {
    let library = variant("full", "EVERYTHING");
    let device = device_of(&library);
    {
        let table = UnifiedTensor::new(counting_table(4, 1), device).unwrap();
        let options = WriteOptions::new().stream(&Stream::new(device).unwrap());
        table.write_with(&on(device, &[1]), &on(device, &[9u32]), &options).unwrap();
        table.index_add(&[1], &on(device, &[9u32])).unwrap();
        assert_eq!(table.gather(&[1]).unwrap().to_vec::<u32>().unwrap(), [1], "the CPU wrote");
    }
    // SAFETY: it is a string, and the device is no longer in use.
    let calls = unsafe { CStr::from_ptr(symbol::<*const c_char>(&library, "calls")) };
    let mut calls: Vec<_> = calls.to_str().unwrap().split_whitespace().collect();
    calls.sort_unstable();
    calls.dedup();
    let all = "allocate_pinned create_stream deallocate_pinned destroy_stream index_add record \
               release_event run_after uint32 unmap wait write";
    assert_eq!(calls.join(" "), all);
}

#[test]
fn it_pools_and_trains_float32_itself_and_the_cpu_does_the_rest() {
    let own = device_of(&compile("examples/backend/training.c", "training", &["-lm"]));
    let gathers_only = device_of(&variant("gathers_only", ""));
    for (device, dtype) in [(own, DType::F32), (own, DType::F64), (gathers_only, DType::F32)] {
        let table = UnifiedTensor::new(HostTensor::zeros(&[3, 1], dtype).unwrap(), device).unwrap();
        let optimizer = Optimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(1.0)).unwrap();
        let (ids, offsets) = (on(device, &[2, 0, 2]), on(device, &[0, 1]));
        let bags = Bags::new(&ids).offsets(&offsets);
        optimizer.step_pooled(&bags, &on(device, &[-1f32, -10.]), &WriteOptions::new()).unwrap();
        let rows = table.gather_pooled(&bags, &GatherOptions::new().dtype(DType::F32)).unwrap();
        assert_eq!(rows.to_vec::<f32>().unwrap(), [11., 21.]);
        let by_the_cpu = (device, dtype) != (own, DType::F32);
        let declined = &table.info().mappings[0].declined;
        assert_eq!(
            [Operation::Pool, Operation::Step].map(|one| declined.contains(&one)),
            [by_the_cpu; 2]
        );
    }
}

#[test]
fn its_failures_come_back_in_its_own_words() {
    let device =
        device_of(&variant("down", "table.gather = fail, table.error_message = error_message"));
    let failure = UnifiedTensor::from(counting_table(1, 1)).gather(&on(device, &[0])).unwrap_err();
    assert_eq!(failure.to_string(), "gather failed: back end down: the link is down (code 42)");
    let too_large = hostgather::Array::empty(&[1 << 60], DType::U8, device);
    assert!(matches!(too_large, Err(Error::OutOfMemory { .. })));
    assert_refused(Stream::new("down:2".parse().unwrap()), "shows 2 device(s)");
}

#[test]
fn a_library_that_does_not_fit_is_refused() {
    for (name, change, words) in [
        ("future", "table.abi_version = 3", "ABI version 3, but this is 2"),
        ("past", "table.abi_version = 1", "ABI version 1, but this is 2; rebuild it"),
        ("absent", "return NULL", "no table for back-end ABI version 2"),
        ("sizeless", "table.size = 0", "cannot have 0 bytes"),
        ("nameless", "table.name = NULL", "has no name"),
        ("incomplete", "table.download = NULL", "lacks download"),
        ("unpaired", "table.map = map", "lacks unmap"),
        ("gatherless", "table.gather = NULL, table.pool = (void *)fail", "lacks gather"),
        ("cuda", "", "\"cuda\" is taken"),
        ("cpu", "", "\"cpu\" is taken"),
        ("a:b", "", "cannot be named"),
    ] {
        assert_refused(load(&variant(name, change)), words);
    }
    assert_refused("future".parse::<Device>(), "unknown device");
    assert_eq!(load(&EXAMPLE).unwrap(), "example");
    assert_refused(load(&EXAMPLE), "\"example\" is taken");
    assert_refused(load("./missing.so".as_ref()), "No such file");
    assert_refused(load("libm.so.6".as_ref()), "exports no hostgather_backend");
}

#[test]
fn the_conformance_suite_catches_a_wrong_gather() {
    let device = device_of(&variant("wrong", "table.gather = misread"));
    let case = "bounds::every_id_type_under_every_rule_at_the_edges";
    assert!(hostgather_conformance::cases().any(|name| name == case));
    assert!(std::panic::catch_unwind(|| hostgather_conformance::check(case, &[device])).is_err());
}
