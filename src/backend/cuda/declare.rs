//! Declaring kernels and their parameter structs in Rust. Each declaration comes with a test that
//! compares it with the CUDA source.

/// Declares `#[repr(C)]` structs, each with the name of the CUDA struct that it mirrors. A pointer
/// there is a `u64` here, and an enum a `u32`.
macro_rules! parameters {
    ($(struct $name:ident = $cuda:literal { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub(super) struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*);
        // SAFETY: its fields are numbers or other such structs, and the assertion leaves no padding.
        unsafe impl bytemuck::NoUninit for $name {}

        #[cfg(test)]
        impl $crate::backend::cuda::declare::check::Mirror for $name {
            const CUDA_NAME: &str = $cuda;

            fn check_fields(source: &str) {
                use $crate::backend::cuda::declare::check::{Mirror, assert_fields};
                let fields = [$((<$type as Mirror>::CUDA_NAME, stringify!($field)),)*];
                assert_fields(source, $cuda, &fields);
                $(<$type as Mirror>::check_fields(source);)*
            }
        }
    )*};
}
pub(super) use parameters;

/// Declares the entry points of `kernels/FILE.cu`, each with the type of its parameter.
macro_rules! kernels {
    (struct $name:ident in $file:literal { $($kernel:ident: $parameter:ty,)* }) => {
        pub(super) struct $name {
            $(pub $kernel: $crate::backend::cuda::module::Kernel<$parameter>,)*
            _module: $crate::backend::cuda::module::Module,
        }

        impl $name {
            const PTX: &str = concat!(include_str!(concat!("../kernels/", $file, ".ptx")), "\0");

            pub(super) fn load(
                context: $crate::backend::cuda::context::PrimaryContext,
            ) -> $crate::Result<Self> {
                let module = $crate::backend::cuda::module::Module::load(context, Self::PTX)?;
                Ok(Self {
                    // SAFETY: the test below checks that the kernel takes this parameter.
                    $($kernel: unsafe { module.kernel(concat!(stringify!($kernel), "\0")) }?,)*
                    _module: module,
                })
            }
        }

        #[test]
        #[allow(non_snake_case)]
        fn $name() {
            use $crate::backend::cuda::declare::check::{assert_kernel, source_of};
            let source = source_of(concat!($file, ".cu"));
            $(assert_kernel::<$parameter>(&source, $name::PTX, stringify!($kernel));)*
        }
    };
}
pub(super) use kernels;

/// Both languages lay a struct out by C's rules, so equal fields in equal order have equal offsets.
#[cfg(test)]
pub(super) mod check {
    pub(in crate::backend::cuda) trait Mirror {
        const CUDA_NAME: &str;

        fn check_fields(_source: &str) {}
    }

    macro_rules! scalars {
        ($($type:ty = $cuda:literal),*) => {
            $(impl Mirror for $type { const CUDA_NAME: &str = $cuda; })*
        };
    }
    scalars!(u32 = "u32", u64 = "u64", i64 = "i64", f32 = "float", f64 = "double");

    /// A kernel file and all that it includes, without comments.
    pub(in crate::backend::cuda) fn source_of(file: &str) -> String {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/backend/cuda/kernels");
        let text = std::fs::read_to_string(format!("{folder}/{file}")).unwrap();
        let expand = |line: &str| match line.strip_prefix("#include \"") {
            Some(included) => source_of(included.split('"').next().unwrap()),
            None => format!("{}\n", line.split("//").next().unwrap()),
        };
        text.lines().map(expand).collect()
    }

    /// The type and the name of each field of a CUDA struct.
    fn fields_of<'a>(source: &'a str, name: &str) -> Vec<(&'a str, &'a str)> {
        let (_, rest) = source.split_once(&format!("struct {name} {{")).expect(name);
        let (body, _) = rest.split_once("};").unwrap();
        let declarations = body.split(';').filter_map(|field| field.trim().rsplit_once(' '));
        let stored_as = |declared: &'a str| match declared {
            pointer if pointer.ends_with('*') => "u64",
            name if source.contains(&format!("enum {name} : u32")) => "u32",
            other => other,
        };
        declarations.map(|(declared, name)| (stored_as(declared.trim()), name)).collect()
    }

    pub(in crate::backend::cuda) fn assert_fields(source: &str, name: &str, ours: &[(&str, &str)]) {
        let ours: Vec<_> =
            ours.iter().map(|&(kind, field)| (kind, field.trim_start_matches("r#"))).collect();
        assert_eq!(ours, fields_of(source, name), "the fields of {name}");
    }

    pub(in crate::backend::cuda) fn assert_kernel<P: Mirror>(source: &str, ptx: &str, name: &str) {
        let signature = format!("KERNEL {name}(const {} ", P::CUDA_NAME);
        assert!(source.contains(&signature), "no {signature}");
        assert!(ptx.contains(&format!(" {name}_param_0[{}]", size_of::<P>())), "{name}'s PTX");
        P::check_fields(source);
    }

    #[test]
    fn swapped_fields_of_one_size_are_noticed() {
        let source = "enum Kind : u32 { A };\nstruct Pair {\n    const u8* to;\n    Kind kind;\n    u32 len;\n};";
        assert_fields(source, "Pair", &[("u64", "to"), ("u32", "kind"), ("u32", "len")]);
        assert_ne!(fields_of(source, "Pair"), [("u64", "to"), ("u32", "len"), ("u32", "kind")]);
    }
}
