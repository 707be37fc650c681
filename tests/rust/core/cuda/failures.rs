//! A driver that is absent, old or failing gives errors, and never a panic, a leak or a wrong byte.

use hostgather::{Array, Device, Error, GatherOptions, Route, Stream, UnifiedTensor};

use super::{GPU, assert_gathers, assert_staged};
use crate::support::process::isolated;
use crate::support::sim::{counter, set, simulated};
use crate::support::{assert_refused, byte_table, counting_table, driver, on, skip};

fn assert_only_the_cpu_works(because: &str) {
    assert_refused(UnifiedTensor::new(byte_table(2, 2), GPU), because);
    assert_eq!(Device::auto(), Device::CPU);
    assert!(hostgather::devices().iter().all(|info| info.device.backend() != "cuda"));
    assert_gathers(&byte_table(5, 5).into(), Device::CPU);
}

#[test]
fn without_a_driver_the_error_says_what_to_install() {
    isolated(&[("LD_LIBRARY_PATH", "")], || match driver::symbol("cuInit") {
        Some(_) => skip("this machine has a driver"),
        None => assert_only_the_cpu_works("libcuda.so.1) was not found"),
    });
}

#[test]
fn a_driver_with_no_gpu_says_why() {
    simulated("profile=stub", || assert_only_the_cpu_works("stubs folder"));
    simulated("profile=no-device", || assert_only_the_cpu_works("CUDA_VISIBLE_DEVICES"));
}

#[test]
fn a_driver_too_old_for_the_kernels_is_staged_to() {
    simulated("ptx_isa=70", || {
        assert_staged(&UnifiedTensor::new(byte_table(9, 9), GPU).unwrap(), "code 222");
    });
}

#[test]
fn a_result_code_from_the_future_is_an_ordinary_error() {
    simulated("fail=cuLaunchKernel:1:9999", || {
        let table = UnifiedTensor::from(byte_table(9, 9));
        let outcome = table.gather(&on(GPU, &[1]));
        assert!(
            matches!(outcome, Err(Error::Driver { call: "cuLaunchKernel", code: 9999, .. })),
            "{outcome:?}"
        );
        assert_gathers(&table, GPU);
    });
}

/// Everything that a table does with a GPU, from mapping to closing.
fn whole_life() -> hostgather::Result<()> {
    let table = UnifiedTensor::new(counting_table(20, 3), GPU)?;
    let options = GatherOptions::new().device(GPU).stream(&Stream::new(GPU)?);
    let ids = Array::copy_of(&[19], GPU)?;
    let results = [
        table.gather_with(&ids, &options)?,
        table.gather_with(&[19], &options)?,
        table.gather_with(&ids, &options.clone().route(Route::Staged))?,
        table.gather_with(&[19], &options.clone().plan("cpu_share=1".parse()?))?,
    ];
    table.cache(GPU, 1000, None)?;
    table.write(&[19], &[1u32; 3])?;
    table.index_add(&ids, &results[0])?;
    let twice = Array::copy_of(&[19, 19], GPU)?;
    let split = table.gather_with(&twice, &options.clone().route(Route::Split))?;
    let sum = table.gather_with(&ids, &options.plan("order=on".parse()?))?;
    assert_eq!(sum.to_vec::<u32>()?, [20; 3]);
    assert_eq!(split.to_vec::<u32>()?, [20; 6]);
    for rows in results {
        assert_eq!(rows.to_vec::<u32>()?, [19; 3]);
    }
    table.close()
}

#[test]
fn a_failure_at_any_driver_call_is_survived() {
    simulated("", || {
        // A driver that fails to start stays unavailable, so that call is left out.
        assert_eq!(crate::support::gpus().len(), 2);
        let mut errors = 0;
        for call in 1.. {
            let injected = counter("injected");
            set(&format!("fail=*:{call}:999"));
            errors += u32::from(whole_life().is_err());
            set("fail=none");
            assert_eq!(
                ["context_depth", "registrations", "pending"].map(counter),
                [0; 3],
                "call {call}"
            );
            if counter("injected") == injected {
                break;
            }
            whole_life().unwrap();
        }
        assert!(errors > 30, "{errors}");
        assert_eq!(["device_bytes", "host_alloc_bytes", "streams"].map(counter), [0; 3]);
    });
}

#[test]
fn a_passing_refusal_to_pin_is_tried_again_ever_more_rarely() {
    simulated("pin_budget=0", || {
        let table = UnifiedTensor::new(byte_table(100, 100), GPU).unwrap();
        set("pin_budget=none,fail=cuMemHostRegister_v2:0:2");
        (0..100).for_each(|_| assert_staged(&table, "limit on pinned memory"));
        assert_eq!(counter("cuMemHostRegister_v2"), 4, "after 1, 4, 16 and 64 calls");

        set("fail=none");
        (0..256).for_each(|_| assert_gathers(&table, GPU));
        assert_eq!(super::mapping(&table).route, Route::Direct);
    });
}

#[test]
fn demanding_the_direct_route_tries_to_pin_at_once() {
    simulated("fail=cuMemHostRegister_v2:0:2", || {
        let table = UnifiedTensor::new(counting_table(100, 1), GPU).unwrap();
        (0..6).for_each(|_| assert_staged(&table, "limit on pinned memory"));
        set("fail=none");
        let rows = table.gather_with(&on(GPU, &[7]), &GatherOptions::new().route(Route::Direct));
        assert_eq!(rows.unwrap().to_vec::<u32>().unwrap(), [7]);
    });
}

#[test]
fn a_gather_goes_on_unordered_when_the_device_is_full() {
    simulated("", || {
        let table = UnifiedTensor::new(counting_table(10, 1), GPU).unwrap();
        let (ids, mut out) = (on(GPU, &[3; 1000]), on(GPU, &[0u32; 1000]));
        let ordered = GatherOptions::new().plan("order=on".parse().unwrap());
        set("fail=cuMemAlloc_v2:0:2");
        table.gather_into(&ids, &mut out, &ordered).unwrap();
        assert_eq!(out.to_vec::<u32>().unwrap(), [3; 1000]);
        assert_eq!(table.reset_stats().unwrap().merged_rows, 0);

        set("fail=none");
        table.gather_into(&ids, &mut out, &ordered).unwrap();
        assert_eq!(table.stats().unwrap().merged_rows, 999);
    });
}

#[test]
fn a_logger_may_use_the_table_that_it_is_warned_about() {
    use std::sync::OnceLock;
    static TABLE: OnceLock<UnifiedTensor> = OnceLock::new();
    struct Writer;

    impl log::Log for Writer {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, _: &log::Record<'_>) {
            let table = TABLE.get().unwrap();
            table.index_add(&on(GPU, &[0]), &on(GPU, &[1u32])).unwrap();
        }
        fn flush(&self) {}
    }

    simulated("profile=no-register,check_leaks=0", || {
        let table = TABLE.get_or_init(|| counting_table(4, 1).into());
        log::set_logger(&Writer).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        assert_eq!(table.gather(&on(GPU, &[0])).unwrap().to_vec::<u32>().unwrap(), [0]);
        assert_eq!(table.gather(&[0]).unwrap().to_vec::<u32>().unwrap(), [1]);
    });
}
