//! The `hostgather` command.

fn main() -> std::process::ExitCode {
    hostgather::cli::run(std::env::args_os()).into()
}
