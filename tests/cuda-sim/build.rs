fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
    // Callers probe with dlopen and dlclose; the state must survive that.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
