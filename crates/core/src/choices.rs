//! The named alternatives, each spelled the same on the command line, in JSON and in messages.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

macro_rules! choices {
    ($($(#[$about:meta])* $name:ident { $($(#[$variant_about:meta])* $variant:ident),+ $(,)? })+) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($(#[$variant_about])* $variant),+ }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )+};
}

choices! {
    /// The kind of device that trains.
    Device {
        /// Intel Gaudi cards
        Hpu,
        /// NVIDIA GPUs
        Cuda,
        /// The host's processors
        Cpu,
    }

    /// How PyTorch executes operations.
    Mode {
        /// Operations gather into a graph that runs at each `mark_step` (HPU only)
        Lazy,
        /// Each operation runs as it comes
        Eager,
        /// Eager, with the model under `torch.compile`
        Compile,
    }

    /// A built-in model.
    Model {
        /// The small convolutional net of Intel's MNIST example
        Cnn,
        /// The residual net of Voyager's tutorial, large enough to scale
        WideResnet,
    }

    /// A built-in data set.
    Dataset {
        /// Handwritten digits, downloaded once
        Mnist,
        /// Pictures of clothes, downloaded once
        FashionMnist,
        /// 10,000 training and 2,000 test digits of MNIST, built into hpurun
        Sample,
    }

    /// The library that runs a built-in model.
    EngineKind {
        /// PyTorch, embedded with its Python
        Torch,
        /// libtorch alone, for CPU and CUDA
        Tch,
    }

    /// What stays the same as a scaling study adds cards.
    Scaling {
        /// The work of each card stays the same: the batch size per rank is fixed
        Weak,
        /// The total work stays the same: the global batch size is fixed
        Strong,
    }

    /// The number format of the forward pass. Weights are always fp32.
    Precision {
        /// 32-bit floats
        Fp32,
        /// bfloat16 under autocast
        Bf16,
    }
}

impl EngineKind {
    /// The file name of the engine's program.
    pub fn program(self) -> String {
        format!("hpurun-{self}")
    }
}

/// A device and an engine, written `cuda` or `cuda:tch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// The device.
    pub device: Device,
    /// The engine.
    pub engine: EngineKind,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (device, engine) = text.trim().split_once(':').unwrap_or((text.trim(), "torch"));
        let device = Device::from_str(device, true).map_err(|_| "the device must be cpu, cuda or hpu")?;
        let engine = EngineKind::from_str(engine, true).map_err(|_| "the engine must be torch or tch")?;
        match (device, engine) {
            (Device::Hpu, EngineKind::Tch) => Err("the tch engine has no HPU device; write hpu"),
            _ => Ok(Self { device, engine }),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.engine {
            EngineKind::Torch => write!(formatter, "{}", self.device),
            engine => write!(formatter, "{}:{engine}", self.device),
        }
    }
}
