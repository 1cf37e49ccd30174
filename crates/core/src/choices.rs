//! The named alternatives, each spelled the same on the command line, in JSON and in messages.

use std::fmt;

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
    /// What computes.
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
        /// 10,000 training and 2,000 test digits of MNIST, inside the program
        Sample,
    }

    /// What runs a built-in model.
    EngineKind {
        /// PyTorch, embedded with its Python
        Torch,
        /// libtorch alone, for CPU and CUDA
        Tch,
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
