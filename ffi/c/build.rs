fn main() {
    // The number changes only if a program that was linked today would stop working.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhostgather.so.1");
    // The library's threads and fork handlers would outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
