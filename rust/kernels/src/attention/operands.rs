//! How K and V become the vectors of the two products, for each dtype and instruction.
//!
//! A *word* is one lane of an operand: one `f32` for an FMA, or two bf16 for a dot product. In a
//! vector of keys, the lanes are positions, so keys are transposed as they are loaded. In a vector
//! of values, the lanes are dims.

use half::bf16;

use crate::element::Element;
use crate::simd::Simd;

/// Keys are transposed a *piece* at a time: so many bytes of each of `LANES` positions.
pub(super) const PIECE_BYTES: usize = 16;

pub(super) type Vector<O> = <<O as Operands>::Simd as Simd>::Vector;

pub(super) trait Operands: Copy + Sync {
    type Simd: Simd;
    /// What the rows of K and V hold.
    type Element;
    /// A vector for each word of a piece.
    type Piece: Copy + AsRef<[Vector<Self>]>;

    /// The elements in a word.
    const DEPTH: usize = 1;
    const PIECE_WORDS: usize = PIECE_BYTES / size_of::<Self::Element>() / Self::DEPTH;
    /// Values are loaded a *chunk* at a time: the dims of two vectors.
    const CHUNK: usize = 2 * Self::Simd::LANES;
    const CHUNK_BYTES: usize = Self::CHUNK * size_of::<Self::Element>();

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`].
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        self.simd().enable(body)
    }

    /// `sum` plus, in each lane, the dot product of the words that `a` and `b` have there.
    #[inline(always)]
    fn dot(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add(a, b, sum)
    }

    /// Rounds `DEPTH` vectors of `f32` to one of words, in the same order.
    #[inline(always)]
    fn words(self, floats: &[Vector<Self>]) -> Vector<Self> {
        floats[0]
    }

    /// # Safety
    /// A piece must be readable at `offset` in each of the first `LANES` rows.
    unsafe fn keys(self, rows: &[*const u8], offset: usize) -> Self::Piece;

    /// A word has the same dim of each of the first `DEPTH` rows.
    ///
    /// # Safety
    /// A chunk must be readable at `offset` in each of those.
    unsafe fn values(self, rows: &[*const u8], offset: usize) -> [Vector<Self>; 2];

    /// Puts the lanes of a chunk of values in the order of their dims.
    fn in_order(self, chunk: [Vector<Self>; 2]) -> [Vector<Self>; 2];

    /// Whether heads of these sizes can be read where they lie.
    fn fit(key_dim: usize, value_dim: usize) -> bool {
        (key_dim * size_of::<Self::Element>()).is_multiple_of(PIECE_BYTES)
            && value_dim >= Self::CHUNK
    }
}

/// Vector `j` has, in its quad `i`, the piece of row `4 * i + j`.
///
/// # Safety
/// As for [`Operands::keys`].
#[inline(always)]
unsafe fn load_pieces<S: Simd>(simd: S, rows: &[*const u8], offset: usize) -> [S::Vector; 4] {
    let mut pieces = [simd.splat(0.0); 4];
    for (j, vector) in pieces.iter_mut().enumerate() {
        // SAFETY: the caller vouches for a piece in each row.
        *vector = unsafe { simd.load_quads(|i| rows[4 * i + j].add(offset)) };
    }
    pieces
}

/// Rows of `f32`.
#[derive(Clone, Copy)]
pub(super) struct Floats<S>(pub S);

impl<S: Simd> Operands for Floats<S> {
    type Simd = S;
    type Element = f32;
    type Piece = [S::Vector; 4];

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    unsafe fn keys(self, rows: &[*const u8], offset: usize) -> Self::Piece {
        // SAFETY: the caller vouches for the memory.
        self.0.transpose_quads(unsafe { load_pieces(self.0, rows, offset) })
    }

    #[inline(always)]
    unsafe fn values(self, rows: &[*const u8], offset: usize) -> [S::Vector; 2] {
        // SAFETY: the caller vouches for the memory.
        unsafe { f32::load_chunk(self.0, rows[0].add(offset).cast()) }
    }

    #[inline(always)]
    fn in_order(self, chunk: [S::Vector; 2]) -> [S::Vector; 2] {
        chunk
    }
}

/// Rows of bf16, which are widened to `f32` in registers.
#[derive(Clone, Copy)]
pub(super) struct Widening<S>(pub S);

impl<S: Simd> Operands for Widening<S> {
    type Simd = S;
    type Element = bf16;
    type Piece = [S::Vector; 8];

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    unsafe fn keys(self, rows: &[*const u8], offset: usize) -> Self::Piece {
        let mut piece = [self.0.splat(0.0); 8];
        // SAFETY: the caller vouches for the rows, and a vector is a chunk of bf16.
        unsafe {
            for (i, pairs) in Floats(self.0).keys(rows, offset).iter().enumerate() {
                [piece[2 * i], piece[2 * i + 1]] =
                    bf16::load_chunk(self.0, std::ptr::from_ref(pairs).cast());
            }
        }
        piece
    }

    #[inline(always)]
    unsafe fn values(self, rows: &[*const u8], offset: usize) -> [S::Vector; 2] {
        // SAFETY: the caller vouches for the memory.
        unsafe { bf16::load_chunk(self.0, rows[0].add(offset).cast()) }
    }

    #[inline(always)]
    fn in_order(self, chunk: [S::Vector; 2]) -> [S::Vector; 2] {
        bf16::in_order(self.0, chunk)
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use dots::Fp8Dot;

/// AVX-512 BF16, which multiplies twice as many elements in an instruction.
#[cfg(target_arch = "x86_64")]
mod dots {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use half::bf16;

    use super::{Floats, Operands, load_pieces};
    use crate::fp8::Fp8;
    use crate::simd::{Avx512, Bf16Dot};

    impl Operands for Bf16Dot {
        type Simd = Avx512;
        type Element = bf16;
        type Piece = [__m512; 4];
        const DEPTH: usize = 2;

        #[inline(always)]
        fn simd(self) -> Avx512 {
            self.simd
        }

        #[inline(always)]
        fn enable<R>(self, body: impl FnOnce() -> R) -> R {
            Self::enable(self, body)
        }

        #[inline(always)]
        fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            Self::dot(self, a, b, sum)
        }

        #[inline(always)]
        fn words(self, floats: &[__m512]) -> __m512 {
            // SAFETY: `self` proves that the processor has the instruction.
            unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(floats[1], floats[0])) }
        }

        #[inline(always)]
        unsafe fn keys(self, rows: &[*const u8], offset: usize) -> Self::Piece {
            // SAFETY: the caller vouches for the memory.
            unsafe { Floats(self.simd).keys(rows, offset) }
        }

        #[inline(always)]
        unsafe fn values(self, rows: &[*const u8], offset: usize) -> [__m512; 2] {
            // SAFETY: the caller vouches for the memory, and `self` for the instructions.
            unsafe {
                let a = _mm512_loadu_si512(rows[0].add(offset).cast());
                let b = _mm512_loadu_si512(rows[1].add(offset).cast());
                transmute([_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b)])
            }
        }

        /// The two vectors have the even and the odd quads of dims.
        #[inline(always)]
        fn in_order(self, [a, b]: [__m512; 2]) -> [__m512; 2] {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe {
                let low = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23);
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
            }
        }
    }

    /// Rows of FP8, which two table lookups turn into bf16 exactly. That takes AVX-512 VBMI.
    #[derive(Clone, Copy)]
    pub(in crate::attention) struct Fp8Dot(Bf16Dot);

    /// For each code without its sign, the low byte of its bf16, and then the high byte.
    static BYTES: [[u8; 128]; 2] = {
        let (mut bytes, mut code) = ([[0; 128]; 2], 0);
        while code < 128 {
            let bits = Fp8::decode(code as u8).to_bits();
            (bytes[0][code], bytes[1][code]) = ((bits >> 16) as u8, (bits >> 24) as u8);
            code += 1;
        }
        bytes
    };

    /// Pairs each of 32 bytes with one of the next 32, so that `decode` leaves them in the order
    /// of [`Bf16Dot`]'s values.
    static PAIRED: [u8; 64] = {
        let (mut sources, mut i) = ([0; 64], 0);
        while i < 64 {
            sources[i] = (i / 2 + i % 2 * 32) as u8;
            i += 1;
        }
        sources
    };

    impl Fp8Dot {
        pub fn detect(dot: Bf16Dot) -> Option<Self> {
            is_x86_feature_detected!("avx512vbmi").then_some(Self(dot))
        }

        /// The bf16 of the first eight codes of each quad, and those of the last eight.
        #[inline(always)]
        fn decode(self, codes: __m512i) -> [__m512; 2] {
            // SAFETY: `self` proves that the processor has the instructions, and all the types
            // are plain bytes.
            unsafe {
                let [low, high] = transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(BYTES);
                let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
                let high = _mm512_permutex2var_epi8(high[0], codes, high[1]);
                // This is `high | codes & 0x80`.
                let high = _mm512_ternarylogic_epi32::<0xf8>(high, codes, _mm512_set1_epi8(-128));
                transmute([_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)])
            }
        }
    }

    impl Operands for Fp8Dot {
        type Simd = Avx512;
        type Element = Fp8;
        type Piece = [__m512; 8];
        const DEPTH: usize = 2;

        #[inline(always)]
        fn simd(self) -> Avx512 {
            self.0.simd
        }

        #[inline(always)]
        fn enable<R>(self, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vbmi")]
            #[inline(never)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { enabled(body) }
        }

        #[inline(always)]
        fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            self.0.dot(a, b, sum)
        }

        #[inline(always)]
        fn words(self, floats: &[__m512]) -> __m512 {
            self.0.words(floats)
        }

        /// Pairs of codes are transposed first, while they are half as large.
        #[inline(always)]
        unsafe fn keys(self, rows: &[*const u8], offset: usize) -> Self::Piece {
            // SAFETY: the caller vouches for the memory, and `self` for the instructions.
            unsafe {
                let pieces = load_pieces(self.0.simd, rows, offset);
                let [a, b, c, d] = transmute::<[__m512; 4], [__m512i; 4]>(pieces);
                let first = [_mm512_unpacklo_epi16(a, b), _mm512_unpacklo_epi16(c, d)];
                let last = [_mm512_unpackhi_epi16(a, b), _mm512_unpackhi_epi16(c, d)];
                transmute([
                    self.decode(_mm512_unpacklo_epi32(first[0], first[1])),
                    self.decode(_mm512_unpackhi_epi32(first[0], first[1])),
                    self.decode(_mm512_unpacklo_epi32(last[0], last[1])),
                    self.decode(_mm512_unpackhi_epi32(last[0], last[1])),
                ])
            }
        }

        #[inline(always)]
        unsafe fn values(self, rows: &[*const u8], offset: usize) -> [__m512; 2] {
            // SAFETY: the caller vouches for the memory, and `self` for the instructions.
            unsafe {
                let a = _mm256_loadu_si256(rows[0].add(offset).cast());
                let b = _mm256_loadu_si256(rows[1].add(offset).cast());
                let both = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(a), b);
                self.decode(_mm512_permutexvar_epi8(transmute::<[u8; 64], __m512i>(PAIRED), both))
            }
        }

        #[inline(always)]
        fn in_order(self, chunk: [__m512; 2]) -> [__m512; 2] {
            self.0.in_order(chunk)
        }
    }
}
