//! Builds a decoder layer from its parts.

use kvgrove_kernels::{
    Activation, DecoderLayer, Experts, FeedForward, GatedMlp, LayerWeights, Mixer, Norm, Residual,
    Rotation, Router, SelfAttention, ShortConv,
};
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::linear::CpuLinear;
use super::{invalid, refused};

type Linear<'py> = PyRef<'py, CpuLinear>;

/// A float32 weight, and epsilon.
pub type NormArguments<'py> = (Exported<'py>, f32);

// Each of the following has the fields of its namesake in the kernels, in their order.

type ResidualArguments<'py> = (Option<NormArguments<'py>>, Option<NormArguments<'py>>, f32);

type MlpArguments<'py> = (Linear<'py>, String, Linear<'py>);

type RouterArguments<'py> = (Linear<'py>, bool, Option<Exported<'py>>, usize, Option<f32>, f32);

#[derive(FromPyObject)]
enum MixerArguments<'py> {
    Attention(
        [usize; 2],
        [Option<NormArguments<'py>>; 2],
        Option<(usize, usize, bool)>,
        f32,
        Option<f32>,
    ),
    Conv(Exported<'py>, Exported<'py>),
}

#[derive(FromPyObject)]
enum FeedForwardArguments<'py> {
    Dense(MlpArguments<'py>),
    Routed(
        RouterArguments<'py>,
        Vec<MlpArguments<'py>>,
        Option<MlpArguments<'py>>,
        Option<Linear<'py>>,
    ),
}

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CpuDecoderLayer(pub DecoderLayer);

#[pymethods]
impl CpuDecoderLayer {
    #[new]
    fn new(
        input: Linear,
        mixer: MixerArguments,
        output: Linear,
        mlp: FeedForwardArguments,
        residuals: [ResidualArguments; 2],
    ) -> PyResult<Self> {
        let weights = LayerWeights {
            input: input.0.clone(),
            mixer: self::mixer(mixer)?,
            output: output.0.clone(),
            mlp: feed_forward(mlp)?,
            residuals: [residual(&residuals[0])?, residual(&residuals[1])?],
        };
        DecoderLayer::new(weights).map(Self).map_err(refused)
    }
}

pub fn norm((weight, epsilon): &NormArguments) -> PyResult<Norm> {
    Ok(Norm { weight: weight.floats("a norm")?, epsilon: *epsilon })
}

fn optional(arguments: &Option<NormArguments>) -> PyResult<Option<Norm>> {
    arguments.as_ref().map(norm).transpose()
}

fn residual((before, after, scale): &ResidualArguments) -> PyResult<Residual> {
    Ok(Residual { before: optional(before)?, after: optional(after)?, scale: *scale })
}

fn mixer(arguments: MixerArguments) -> PyResult<Mixer> {
    Ok(match arguments {
        MixerArguments::Attention(heads, [q, k], rotation, scale, softcap) => {
            let norms = [optional(&q)?, optional(&k)?];
            let rotation = rotation.map(|(table, pairs, is_interleaved)| Rotation {
                table,
                pairs,
                is_interleaved,
            });
            Mixer::Attention(SelfAttention { heads, norms, rotation, scale, softcap })
        }
        MixerArguments::Conv(weight, bias) => Mixer::Conv(
            ShortConv::new(weight.floats("a filter")?, bias.floats("a bias")?).map_err(refused)?,
        ),
    })
}

fn gated_mlp((gate_up, activation, down): MlpArguments) -> PyResult<GatedMlp> {
    let activation = match activation.as_str() {
        "silu" => Activation::Silu,
        "gelu_tanh" => Activation::GeluTanh,
        other => return Err(invalid(format!("no activation is named {other:?}"))),
    };
    Ok(GatedMlp { gate_up: gate_up.0.clone(), activation, down: down.0.clone() })
}

fn feed_forward(arguments: FeedForwardArguments) -> PyResult<FeedForward> {
    Ok(match arguments {
        FeedForwardArguments::Dense(mlp) => FeedForward::Dense(gated_mlp(mlp)?),
        FeedForwardArguments::Routed(router, routed, shared, shared_gate) => {
            let (matrix, is_softmax, bias, top_k, epsilon, scale) = router;
            let bias = bias.map(|bias| bias.floats("a bias")).transpose()?;
            FeedForward::Routed(Experts {
                router: Router {
                    matrix: matrix.0.clone(),
                    is_softmax,
                    bias,
                    top_k,
                    epsilon,
                    scale,
                },
                routed: routed.into_iter().map(gated_mlp).collect::<PyResult<_>>()?,
                shared: shared.map(gated_mlp).transpose()?,
                shared_gate: shared_gate.map(|gate| gate.0.clone()),
            })
        }
    })
}
