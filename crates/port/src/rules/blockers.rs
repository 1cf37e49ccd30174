//! What no rewrite can bring to a Gaudi. It is reported before the job is submitted.

use hpurun_core::{Finding, Severity};

use super::{DOES_NOTHING, Rule};
use crate::index::{last_word, within};
use crate::report::Report;
use crate::script::Script;
use crate::syntax::Node;

pub const CUDA_LIBRARY: Rule = Rule {
    name: "cuda-library",
    summary: "Triton, CuPy, Apex, bitsandbytes, flash-attention, compiled graph neural network libraries and similar ones. \
              An import under `try` is only a warning",
    example: ["import flash_attn", "import flash_attn"],
    report: report_libraries,
    ..DOES_NOTHING
};

pub const CUDA_KERNEL: Rule = Rule {
    name: "cuda-kernel",
    summary: "CUDA extensions, kernels in strings, and `.cu` files",
    example: [
        "torch.utils.cpp_extension.CUDAExtension(name, sources)",
        "torch.utils.cpp_extension.CUDAExtension(name, sources)",
    ],
    report: report_kernels,
    ..DOES_NOTHING
};

pub const DATA_PARALLEL: Rule = Rule {
    name: "data-parallel",
    summary: "`DataParallel`, which uses several cards from one process",
    example: ["model = torch.nn.DataParallel(model)", "model = torch.nn.DataParallel(model)"],
    report: report_data_parallel,
    ..DOES_NOTHING
};

pub const FRAMEWORK: Rule = Rule {
    name: "framework",
    summary: "What to install for a library that chooses the device itself, such as the Trainer, Lightning or DeepSpeed",
    example: ["import deepspeed", "import deepspeed"],
    report: report_frameworks,
    ..DOES_NOTHING
};

const REWRITE_KERNEL: &str =
    "write the operation with PyTorch's own operators, or as a TPC kernel behind Intel's custom-operator API";
pub const DEEPSPEED: &str =
    "install Intel's fork, HabanaAI/DeepSpeed, for the same Gaudi software release as the image";
const ATTENTION: &str = "use `torch.nn.functional.scaled_dot_product_attention`, or `FusedSDPA` from `habana_frameworks.torch.hpex.kernels`";

/// Packages, and what to use instead.
const LIBRARIES: &[(&[&str], &str)] = &[
    (
        &[
            "triton",
            "pycuda",
            "numba.cuda",
            "cuda",
            "tinycudann",
            "liger_kernel",
            "mamba_ssm",
            "causal_conv1d",
            "cutlass",
            "nvdiffrast",
            "gsplat",
            "diff_gaussian_rasterization",
            "cuequivariance_torch",
        ],
        REWRITE_KERNEL,
    ),
    (&["cupy", "cupyx"], "use torch tensors on the HPU, or NumPy and SciPy on the CPU"),
    (
        &["faiss.StandardGpuResources", "faiss.index_cpu_to_gpu", "faiss.index_cpu_to_all_gpus"],
        "keep the index on the CPU",
    ),
    (&["cudf", "cuml", "cugraph"], "use pandas, scikit-learn or NetworkX on the CPU"),
    (
        &["apex", "amp_C", "timm.utils.ApexScaler"],
        "use `torch.autocast`, DDP and `torch.optim`; fused optimizers are in `habana_frameworks.torch.hpex.optimizers`",
    ),
    (
        &[
            "bitsandbytes",
            "transformers.BitsAndBytesConfig",
            "peft.LoftQConfig",
            "auto_gptq",
            "awq",
            "autoawq",
            "unsloth",
        ],
        "train in bfloat16 with `torch.optim`; to quantize on Gaudi2 or later, see Intel Neural Compressor",
    ),
    (&["flash_attn", "flash_attn_interface", "xformers"], ATTENTION),
    (
        &["torch_scatter", "torch_sparse", "torch_cluster", "torch_spline_conv", "pyg_lib", "dgl"],
        "use `index_add_`, `scatter_reduce` or dense matrices, with graphs padded to a few fixed sizes",
    ),
    (&["spconv", "MinkowskiEngine", "torchsparse"], "use dense convolutions"),
    (&["transformer_engine"], "use bfloat16; on Gaudi2 or later, FP8 is in Intel's own Transformer Engine"),
    (&["tensorrt", "torch_tensorrt"], "run the PyTorch model itself"),
    (&["nvidia.dali"], "use `torch.utils.data.DataLoader`"),
    (
        &["pynvml", "nvidia_smi", "nvidia_ml_py", "GPUtil", "gpustat"],
        "use `torch.hpu.memory_stats()`, `pyhlml` or `hl-smi`",
    ),
];

const FRAMEWORKS: &[(&[&str], &str)] = &[
    (&["deepspeed"], DEEPSPEED),
    (&["horovod"], "use DistributedDataParallel"),
    (
        &["torch_geometric"],
        "it can run without its compiled extensions, but each new graph size causes a recompilation: pad graphs to a few fixed sizes",
    ),
];

fn look_up(table: &[(&[&'static str], &'static str)], path: &str) -> Option<(&'static str, &'static str)> {
    table.iter().find_map(|(names, fix)| Some((*names.iter().find(|name| within(path, name))?, *fix)))
}

/// Extensions are by custom called `something_cuda`.
fn library(path: &str) -> Option<(&str, &'static str)> {
    let package = path.trim_start_matches('.').split('.').next().filter(|name| name.ends_with("_cuda"));
    look_up(LIBRARIES, path).or(package.filter(|_| !path.starts_with('.')).map(|name| (name, REWRITE_KERNEL)))
}

fn for_cuda(word: &str) -> bool {
    let version = word.strip_prefix("cuda").or(word.strip_prefix("cu"));
    matches!(word, "gpu" | "cuda")
        || version.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// By custom, `cupy-cuda12x` is imported as `cupy`.
pub fn module_of_package(name: &str) -> String {
    name.split('-').filter(|word| !for_cuda(word)).collect::<Vec<_>>().join("_")
}

/// What to do without a package of a requirements file, if it is for NVIDIA GPUs.
pub fn instead_of_package(name: &str) -> Option<&'static str> {
    let module = module_of_package(name);
    let names = |(names, _): &&(&[&str], &str)| names.iter().any(|name| name.eq_ignore_ascii_case(&module));
    match LIBRARIES.iter().find(names) {
        Some((_, fix)) => Some(fix),
        None if name.starts_with("nvidia-") => Some("NVIDIA's other libraries with it"),
        None => name.split('-').any(for_cuda).then_some("use its build for the CPU, if it has one"),
    }
}

pub fn is_cuda_library(path: &str) -> bool {
    library(path).is_some()
}

fn report_libraries<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let mut optional = Vec::new();
    for import in &script.imports {
        let Some((name, fix)) = library(&import.path) else { continue };
        let attempted =
            import.node.lineage().any(|node| node.role() == "body" && node.parent().is("try_statement"));
        if attempted && !optional.contains(&name) {
            optional.push(name);
        }
        let severity = if attempted { Severity::Warning } else { Severity::Error };
        report.add(import.node, severity, format!("`{name}` is built for NVIDIA GPUs"), fix);
    }
    // A kernel's every line uses Triton's language, and its `@triton.jit` is reported.
    for (node, path) in script.references().filter(|(_, path)| !within(path, "triton.language")) {
        if let Some((name, fix)) = library(path) {
            let severity = if optional.contains(&name) { Severity::Warning } else { Severity::Error };
            report.add(node, severity, format!("`{path}` is built for NVIDIA GPUs"), fix);
        }
    }
    for string in script
        .all("string")
        .filter(|string| matches!(string.literal(), Some("flash_attention_2" | "flash_attention_3")))
    {
        if script.values.target(string).contains("attn") {
            report.error(string, "flash-attention is built for NVIDIA GPUs", "use \"sdpa\"");
        }
    }
    for flag in
        script.all("keyword_argument").filter(|flag| matches!(flag.name(), "load_in_8bit" | "load_in_4bit"))
    {
        if let (Some((_, fix)), true) = (
            library("bitsandbytes"),
            script.origins(flag.field("value")).iter().any(|value| value.is("true")),
        ) {
            let message = format!("`{}` needs bitsandbytes, which is built for NVIDIA GPUs", flag.name());
            report.error(flag, message, fix);
        }
    }
}

fn report_kernels<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    for (call, path) in script.imported_calls().filter(|(_, path)| within(path, "torch.utils.cpp_extension"))
    {
        let has_cuda = call.keyword("cuda_sources").is_some() || call.text().contains(".cu");
        match last_word(path) {
            "load" | "load_inline" if !has_cuda => {
                let message = "a compiled extension cannot read tensors that are on a Gaudi";
                report.warning(call, message, REWRITE_KERNEL);
            }
            "load" | "load_inline" | "CUDAExtension" => {
                report.error(call, "this builds a CUDA extension", REWRITE_KERNEL)
            }
            _ => {}
        }
    }
    for source in
        script.all("string").filter(|string| string.text().contains("__global__ ") && !string.is_statement())
    {
        report.error(source, "this string contains a CUDA kernel", REWRITE_KERNEL);
    }
}

pub fn kernel_file() -> Finding {
    Finding {
        line: Some(1),
        ..Finding::new(CUDA_KERNEL.name, Severity::Error, "this file is CUDA source", REWRITE_KERNEL)
    }
}

fn report_data_parallel<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let is_parallel =
        |path: &str| within(path, "torch") && matches!(last_word(path), "DataParallel" | "data_parallel");
    let is_base = |node: &Node| node.parent().role() == "superclasses";
    let imported = script
        .references()
        .filter(|(node, path)| is_parallel(path) && (node.call().is_some() || is_base(node)));
    for node in imported
        .map(|(node, _)| node)
        .chain(script.calls("DataParallel").filter_map(|call| call.field("function")))
    {
        let fix = "use DistributedDataParallel with `hpurun run -n N`; for one card, remove the wrapper";
        let message =
            "`DataParallel` uses several cards from one process, but a process can use only one Gaudi card";
        report.error(node, message, fix);
    }
}

fn report_frameworks<'a>(script: &Script<'a>, report: &mut Report<'_, 'a>) {
    let mut seen = Vec::new();
    let imports = script.imports.iter().map(|import| (import.node, import.path.as_str()));
    for (node, path) in imports.chain(script.references()) {
        if let Some((name, fix)) = look_up(FRAMEWORKS, path).filter(|(name, _)| !seen.contains(name)) {
            seen.push(name);
            let message = format!("`{name}` has its own device handling, which `hpurun port` cannot change");
            report.warning(node, message, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::reports;

    #[test]
    fn libraries_by_import_and_by_use() {
        for library in
            ["triton", "cupy", "apex.amp", "bitsandbytes", "flash_attn", "torch_scatter", "dgl", "roi_cuda"]
        {
            reports(
                &format!("import {library} as lib\nlib.run()"),
                &["1 error cuda-library", "2 error cuda-library"],
            );
        }
        reports("from numba import cuda, njit\n@njit\ndef f(): pass", &["1 error cuda-library"]);
        reports(
            "load(m, load_in_4bit=True, attn_implementation='flash_attention_2')",
            &["1 error cuda-library"; 2],
        );
        reports("import tritonclient\nfrom . import apex", &[]);
    }

    #[test]
    fn an_optional_library_does_not_block() {
        reports(
            "try:\n    import apex\nexcept ImportError:\n    pass\napex.run()",
            &["2 warning cuda-library", "5 warning cuda-library"],
        );
    }

    #[test]
    fn kernels() {
        reports(
            "from torch.utils.cpp_extension import load\nload('op', ['op.cu'])",
            &["2 error cuda-kernel"],
        );
        reports("source = '__global__ void add() {}'", &["1 error cuda-kernel"]);
    }

    #[test]
    fn parallelism() {
        reports(
            "from torch.nn import DataParallel as DP\nisinstance(m, DP)\nm = DP(m)",
            &["3 error data-parallel"],
        );
    }
}
