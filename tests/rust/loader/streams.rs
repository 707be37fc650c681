//! What a loader asks of the driver. The simulator runs work only when a wait depends on it.

use std::time::{Duration, Instant};

use hostgather::{Device, LoaderOptions, Stream};

use crate::loader::{NODES, contents, loader, sampler, table};
use crate::support::sim::{counter, set, simulated};
use crate::support::{assert_refused, on};

const GPU: Device = Device::cuda(0);

#[test]
fn the_consumers_stream_waits_and_the_host_does_not() {
    simulated("", || {
        let loader = loader(&LoaderOptions::new(50).sampler(&sampler()).device(GPU));
        contents(loader.epoch(0).unwrap());
        let (consumer, syncs) = (Stream::new(GPU).unwrap(), counter("syncs"));
        let batch = loader.epoch(1).unwrap().next().unwrap().unwrap();
        assert_eq!(counter("syncs"), syncs);

        Stream::default_of(GPU).synchronize().unwrap();
        consumer.synchronize().unwrap();
        let queued = counter("pending");
        assert!(queued >= 6, "four uploads, and ids and a kernel for the table, not {queued}");
        batch.use_on(&consumer).unwrap();
        assert_eq!(counter("pending"), queued);
        consumer.synchronize().unwrap();
        assert_eq!(counter("pending"), 0);
    });
}

#[test]
fn no_more_than_prefetch_batches_are_made_ahead() {
    simulated("", || {
        let mut batches = loader(&LoaderOptions::new(1).device(GPU).prefetch(3)).epoch(0).unwrap();
        let started = Instant::now();
        for made in [3, 4] {
            while counter("cuLaunchKernel") < made && started.elapsed().as_secs() < 60 {
                std::thread::yield_now();
            }
            std::thread::sleep(Duration::from_millis(50));
            assert_eq!(counter("cuLaunchKernel"), made);
            batches.next().unwrap().unwrap();
        }
    });
}

#[test]
fn device_memory_stays_flat_and_goes_with_the_loader() {
    simulated("", || {
        let loader = loader(&LoaderOptions::new(5).device(GPU).prefetch(3));
        for epoch in 0..20 {
            contents(loader.epoch(epoch).unwrap().take(4));
        }
        // Each of the five batches that can be alive has four arrays, in blocks of 512 bytes.
        assert!(counter("device_bytes") <= 2 * 5 * 4 * 512, "{}", counter("device_bytes"));
        drop(loader);
        assert_eq!(["device_bytes", "registrations", "streams", "pending"].map(counter), [0; 4]);
    });
}

#[test]
fn a_drivers_error_fails_its_own_batch() {
    simulated("", || {
        let loader = loader(&LoaderOptions::new(10).device(GPU).threads(1));
        set("fail=cuLaunchKernel:3:1");
        let mut batches: Vec<_> = loader.epoch(0).unwrap().collect();
        assert_refused(batches.remove(2), "cuLaunchKernel");
        assert_eq!(contents(batches).len(), 4);
    });
}

#[test]
fn a_device_that_cannot_pin_gets_the_same_batches() {
    simulated("profile=no-register", || {
        let options = LoaderOptions::new(20).sampler(&sampler());
        let expected = contents(loader(&options).epoch(0).unwrap());
        assert_eq!(contents(loader(&options.device(GPU)).epoch(0).unwrap()), expected);
    });
}

#[test]
fn another_streams_bad_id_does_not_reach_the_loader() {
    simulated("", || {
        let x = table(NODES, 3);
        x.gather(&on(GPU, &[999])).unwrap().to_vec::<u32>().unwrap();
        let options = LoaderOptions::new(1).device(GPU);
        let loader = hostgather::Loader::new([("x", x.clone())], &[0, 2], &options).unwrap();
        assert_eq!(contents(loader.epoch(0).unwrap()).len(), 2);
        assert_refused(x.synchronize(), "id 999");
    });
}

#[test]
fn with_an_old_driver_only_the_consumer_waits_for_the_whole_device() {
    simulated("hide=cuCtxRecordEvent", || {
        let (loader, own) =
            (loader(&LoaderOptions::new(1).device(GPU).prefetch(1)), Stream::new(GPU).unwrap());
        // SAFETY: `own` outlives every use.
        let foreign = unsafe { Stream::from_raw(GPU, own.handle()) };
        let held: Vec<_> = loader.epoch(0).unwrap().map(Result::unwrap).collect();
        held.iter().for_each(|batch| batch.use_on(&foreign).unwrap());
        drop(held);

        let (waits, mut batches) = (counter("cuCtxSynchronize"), loader.epoch(1).unwrap());
        assert!(batches.wait(Duration::from_secs(60)));
        assert_eq!(counter("cuCtxSynchronize"), waits);
        batches.next().unwrap().unwrap();
        assert_eq!(counter("cuCtxSynchronize"), waits + 1);
    });
}
