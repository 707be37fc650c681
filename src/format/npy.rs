//! NumPy's .npy, versions 1 to 3.

use std::io::{BufReader, Read};

use super::fortran::ColumnMajor;
use super::{Container, Decode, Input, ReadOptions, Sink, Source, Typing, Writer, expect_no_key};
use crate::{DType, Layout, Result};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
const USUAL_HEADER_BYTES: usize = 4096;
const MOST_HEADER_BYTES: usize = 1 << 20;
/// As in NumPy.
const MOST_AXES: usize = 64;
const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// NumPy's letter for the kind of a type, if it has one.
fn kind(dtype: DType) -> Option<char> {
    match dtype {
        DType::Bool => Some('b'),
        DType::F16 | DType::F32 | DType::F64 => Some('f'),
        DType::Complex64 | DType::Complex128 => Some('c'),
        _ if dtype.is_signed_integer() => Some('i'),
        _ if dtype.is_integer() => Some('u'),
        _ => None,
    }
}

/// The header for a row-major array, padded so that the data starts at a multiple of `alignment`.
pub(crate) fn header(shape: &[usize], dtype: DType, alignment: usize) -> Result<Vec<u8>> {
    if shape.len() > MOST_AXES {
        return Err(crate::error::invalid!("a .npy file holds at most {MOST_AXES} axes"));
    }
    let order = if dtype.size() == 1 || kind(dtype).is_none() { '|' } else { NATIVE_ORDER };
    let descr = format!("{order}{}{}", kind(dtype).unwrap_or('V'), dtype.size());
    let axes: String = shape.iter().map(|axis| format!("{axis}, ")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({axes}), }}");
    let len = (10 + text.len() + 1).next_multiple_of(alignment);
    let mut bytes = [MAGIC, &[1, 0], &(len as u16 - 10).to_le_bytes(), text.as_bytes()].concat();
    bytes.resize(len - 1, b' ');
    bytes.push(b'\n');
    Ok(bytes)
}

/// A store's headers are mostly spaces, so those go a word at a time.
fn without_padding(text: &[u8]) -> &[u8] {
    let text = text.strip_suffix(b"\n").unwrap_or(text);
    let words = text.rchunks_exact(8).take_while(|word| *word == b"        ").count();
    &text[..text.len() - 8 * words]
}

pub(crate) struct Npy(pub Input);

impl Container for Npy {
    fn format(&self) -> &'static str {
        "npy"
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let Self(input) = self;
        expect_no_key(input, options)?;
        let mut reader = BufReader::with_capacity(USUAL_HEADER_BYTES, input.reader(0..input.len()));
        let header = Header::read(input, &mut reader)?;
        Ok(header.source(Source::plain(input, header.len, header.layout.clone())?))
    }
}

pub(super) struct Header {
    /// Where the data starts.
    pub len: u64,
    pub layout: Layout,
    typing: Typing,
    column_major: bool,
    swapped: bool,
}

impl Header {
    pub(super) fn read(input: &Input, reader: &mut dyn Read) -> Result<Self> {
        let mut take = |len| {
            let mut bytes = vec![0; len];
            reader.read_exact(&mut bytes).map(|()| bytes).map_err(|error| input.failed(error))
        };
        let width = match take(8)?.strip_prefix(MAGIC) {
            Some([1, 0]) => 2,
            Some([2 | 3, 0]) => 4,
            Some(&[major, minor]) => {
                return Err(input.damaged(format!(".npy version {major}.{minor} is unknown")));
            }
            _ => return Err(input.damaged("not a .npy array")),
        };
        let len = take(width)?.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
        if len > MOST_HEADER_BYTES {
            let reason =
                format!("its header of {len} bytes is over the limit, {MOST_HEADER_BYTES}");
            return Err(input.damaged(reason));
        }
        let text = take(len)?;
        Self::parse(&String::from_utf8_lossy(without_padding(&text)), (8 + width + len) as u64)
            .map_err(|reason| input.damaged(format!("in the .npy header: {reason}")))
    }

    /// The header is a Python dictionary, of which only three flat entries are of use.
    fn parse(text: &str, len: u64) -> Result<Self, String> {
        let mut text = Literal(text);
        let (mut descr, mut column_major, mut shape) = (None, None, None);
        text.expect("{")?;
        while !text.eat("}") {
            let key = text.string()?;
            text.expect(":")?;
            match key {
                "descr" if text.eat("[") || text.eat("(") => {
                    return Err("records are not supported; save one field as an array".into());
                }
                "descr" => descr = Some(text.string()?),
                "fortran_order" if text.eat("True") => column_major = Some(true),
                "fortran_order" => column_major = text.expect("False").map(|()| Some(false))?,
                "shape" => shape = Some(text.shape()?),
                _ => return Err(format!("unknown key {key:?}")),
            }
            text.comma_or("}")?;
        }
        let (Some(descr), Some(column_major), Some(shape)) = (descr, column_major, shape) else {
            return Err("it needs descr, fortran_order and shape".into());
        };
        let (dtype, typing) = element_type(descr)?;
        let layout = Layout::new(&shape, dtype).map_err(|error| error.to_string())?;
        let foreign = if NATIVE_ORDER == '<' { '>' } else { '<' };
        let long_axes = shape.iter().filter(|&&axis| axis > 1).count();
        Ok(Self {
            len,
            typing,
            column_major: column_major && long_axes > 1 && layout.nbytes() > 0,
            swapped: descr.starts_with(foreign) && dtype.size() > 1,
            layout,
        })
    }

    /// The array, given its bytes as they were saved.
    pub(super) fn source(&self, mut saved: Source) -> Source {
        let (path, layout) = (saved.path.clone(), || self.layout.clone());
        if self.column_major {
            saved = Source::encoded(&path, layout(), "it is in Fortran order", ColumnMajor(saved));
        }
        if self.swapped {
            saved = Source::encoded(&path, layout(), "its bytes are swapped", Swapped(saved));
        }
        Source { typing: self.typing, ..saved }
    }
}

fn element_type(descr: &str) -> Result<(DType, Typing), String> {
    let mut code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr).chars();
    let (letter, typing) = match (code.next(), code.as_str()) {
        (Some('O'), _) => return Err("it holds pickled objects, which are never loaded".into()),
        // As ml_dtypes saves bfloat16 and the 8-bit floats.
        (Some('V'), _) | (Some('f'), "1") => (Some('u'), Typing::Opaque),
        (letter, _) => (letter, Typing::Declared),
    };
    let size = code.as_str().parse().ok().filter(|_| letter.is_some());
    let dtype = DType::ALL.iter().find(|&&t| kind(t) == letter && Some(t.size()) == size);
    dtype.map(|&dtype| (dtype, typing)).ok_or_else(|| format!("dtype {descr:?} is not supported"))
}

/// What is left to parse.
struct Literal<'a>(&'a str);

impl<'a> Literal<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn expected(&self, what: &str) -> String {
        format!("expected {what} at {:?}", self.0.chars().take(20).collect::<String>())
    }

    fn comma_or(&mut self, close: &str) -> Result<(), String> {
        let found = self.eat(",") || self.0.starts_with(close);
        if found { Ok(()) } else { Err(self.expected(close)) }
    }

    fn string(&mut self) -> Result<&'a str, String> {
        let quote = ["'", "\"", "u'"].into_iter().find(|quote| self.eat(quote));
        let parts = quote.and_then(|quote| self.0.split_once(&quote[quote.len() - 1..]));
        let (string, rest) = parts.ok_or_else(|| self.expected("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    fn shape(&mut self) -> Result<Vec<usize>, String> {
        let mut shape = Vec::new();
        self.expect("(")?;
        while !self.eat(")") {
            let rest = self.0.trim_start_matches(|c: char| c.is_ascii_digit());
            let axis = self.0[..self.0.len() - rest.len()].parse();
            shape.push(axis.map_err(|_| self.expected("a length"))?);
            if shape.len() > MOST_AXES {
                return Err(format!("more than {MOST_AXES} axes"));
            }
            // Python 2 marked long integers.
            self.0 = rest.strip_prefix('L').unwrap_or(rest);
            self.comma_or(")")?;
        }
        Ok(shape)
    }
}

struct Swapped(Source);

impl Decode for Swapped {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let dtype = self.0.layout.dtype();
        let parts = if kind(dtype) == Some('c') { 2 } else { 1 };
        self.0.decode(&Swapping { sink, width: dtype.size() / parts })
    }
}

struct Swapping<'a> {
    sink: &'a dyn Sink,
    width: usize,
}

impl Sink for Swapping<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        fn swap<const N: usize>(bytes: &mut [u8]) {
            bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
        }
        self.sink.fill(at, len, &mut |out| {
            write(out).map(|()| match self.width {
                2 => swap::<2>(out),
                4 => swap::<4>(out),
                _ => swap::<8>(out),
            })
        })
    }
}
