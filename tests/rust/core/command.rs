//! `hostgather doctor` and `hostgather bench`, and the main job on real input.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::{gpus, skip};

/// A bundle for a GPU host has the command somewhere else than the build had.
fn hostgather(arguments: &[&str]) -> Command {
    let program =
        std::env::var_os("HOSTGATHER_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_hostgather").into());
    let mut command = Command::new(program);
    command.args(arguments);
    command
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout(hostgather(arguments).arg("--json"))).unwrap()
}

#[test]
fn doctor_tries_every_gpu() {
    let report = json(&["doctor"]);
    let listed = report["devices"].as_array().unwrap();
    // A child process has seen fewer OpenCL devices than its parent where this names several.
    if std::env::var_os("OCL_ICD_FILENAMES").is_none() {
        assert_eq!(listed.len(), hostgather::devices().len());
    }
    let findings = report["findings"].as_array().unwrap();
    for gpu in gpus() {
        assert!(listed.iter().any(|found| found["device"] == gpu.to_string()), "{listed:?}");
        let about_it = |finding: &&Value| {
            finding["subject"] == gpu.to_string() && finding["topic"] == "writable memory"
        };
        assert_eq!(findings.iter().find(about_it).unwrap()["remedy"], Value::Null);
    }
    assert!(stdout(&mut hostgather(&["doctor"])).contains("huge pages"));
}

#[test]
fn doctor_says_why_there_is_no_gpu() {
    let mut doctor = hostgather(&["doctor"]);
    let report =
        stdout(doctor.env("CUDA_VISIBLE_DEVICES", "").env("CUDA_SIM", "profile=no-device"));
    let cause =
        if gpus().is_empty() { "cuda is unavailable" } else { "check CUDA_VISIBLE_DEVICES" };
    assert!(report.contains(cause), "{report}");
}

#[test]
fn bench_measures_every_route_beside_its_ceiling() {
    let report = json(&["bench", "--table-mib", "1", "--row-bytes", "188", "--batch", "50"]);
    let results = report["workloads"][0]["results"].as_array().unwrap();
    let routes: Vec<_> = results.iter().map(|result| result["route"].as_str().unwrap()).collect();
    let all = ["memcpy", "cpu", "pinned copy", "staged", "split", "split", "direct", "direct"];
    assert_eq!(routes, all[..if gpus().is_empty() { 2 } else { 8 }]);
    assert!(results.iter().all(|result| result["bytes_per_second"].as_f64().unwrap() > 0.0));
}

#[test]
fn a_missing_device_is_an_error_and_not_a_quiet_cpu_run() {
    let output = hostgather(&["bench", "--device", "cuda:99"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("is unavailable"));
}

#[test]
fn coras_rows_come_out_on_every_device() {
    let Some(data) = std::env::var_os("HOSTGATHER_TEST_DATA") else {
        return skip("HOSTGATHER_TEST_DATA is not set");
    };
    let (cora, folder) = (PathBuf::from(data).join("cora/cora.npz"), tempfile::tempdir().unwrap());
    // The words that NumPy finds in papers 0, 2707 and 5: `np.flatnonzero(features[i])`.
    let words: [&[usize]; 3] = [
        &[19, 81, 146, 315, 774, 877, 1194, 1247, 1274],
        &[19, 186, 329, 447, 454, 754, 774, 896, 1022, 1114, 1328, 1412, 1414],
        &[23, 247, 291, 378, 474, 507, 801, 1131, 1159, 1177, 1328, 1333, 1379],
    ];
    let mut expected = vec![0f32; 3 * 1433];
    for (row, words) in words.iter().enumerate() {
        words.iter().for_each(|word| expected[row * 1433 + word] = 1.0);
    }
    for device in ["cpu".into()].into_iter().chain(gpus().iter().map(ToString::to_string)) {
        let out = folder.path().join(format!("{device}.npy"));
        let arguments =
            ["gather", "--key", "features", "--ids", "0,2707,5", "--device", &device, "-o"];
        stdout(hostgather(&arguments).args([&out, &cora]));
        let rows = hostgather::open(&out, &hostgather::OpenOptions::new()).unwrap();
        assert!(rows.host().unwrap().to_vec::<f32>().unwrap() == expected, "{device}");
    }
}
