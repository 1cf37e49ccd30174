//! Whether the driver, the bridge, torch and MPI belong together.

use crate::Node;
use crate::gaudi::{FIRST_WITH_DRIVER_TOLERANCE, Generation, LAST_FOR_FIRST_GENERATION, Release};
use crate::python::Interpreter;
use hpurun_core::Result;

use super::{Line, Rule};

fn matching_image(release: Release) -> String {
    match release.facts() {
        Some(facts) => format!("use an image of release {release}, such as {}", facts.image()),
        None => {
            format!("use Intel's PyTorch image of release {release}, under vault.habana.ai/gaudi-docker/")
        }
    }
}

pub(super) fn driver(node: &Node, python: Option<&Interpreter>) -> Line {
    let rule = Rule("driver");
    let Some((driver, host)) =
        node.driver().and_then(|driver| Some((driver, driver.parse::<Release>().ok()?)))
    else {
        let fix = "compare `hl-smi`'s driver version with the image's release";
        return rule.skip("sysfs shows no driver version", fix);
    };
    let Some(image) = python.and_then(Interpreter::release) else {
        let message = format!("the driver is {driver}, and the image's release is unknown");
        return rule.skip(message, matching_image(host));
    };
    let both = format!("the host's driver is {driver}, and the image is release {image}");
    let first_generation = node.generation() == Some(Generation::Gaudi);
    if first_generation && image > LAST_FOR_FIRST_GENERATION {
        let fix = matching_image(host.min(LAST_FOR_FIRST_GENERATION));
        let message = format!("{both}, which no longer lists first-generation cards");
        return if host == image { rule.warn(message, fix) } else { rule.fail(message, fix) };
    }
    let neighbours = host.0 == image.0 && host.1.abs_diff(image.1) == 1;
    if host == image {
        rule.pass(both)
    } else if neighbours && !first_generation && host.max(image) >= FIRST_WITH_DRIVER_TOLERANCE {
        rule.warn(format!("{both}; one release apart is tolerated"), matching_image(host))
    } else {
        rule.fail(both, matching_image(host))
    }
}

pub(super) fn bridge(python: &Interpreter) -> Line {
    let rule = Rule("bridge");
    let Some(bridge) = &python.bridge else {
        return rule.fail(
            format!("{} has no habana_frameworks, so it cannot use the cards", python.executable.display()),
            "use the Python of Intel's Gaudi image, or a virtual environment made with --system-site-packages",
        );
    };
    let restore_torch = "uninstall it (`pip uninstall torch`, also from ~/.local) or restart from Intel's image, \
                    and keep torch, torchvision and torchaudio out of requirements files";
    let Some(torch) = &python.torch else {
        return rule
            .fail(format!("bridge {bridge} is there, but torch is not"), "restart from Intel's Gaudi image");
    };
    let Some(wanted) = python.release().and_then(Release::facts).map(|facts| facts.torch) else {
        let fix = "see Intel's support matrix";
        return rule.skip(format!("hpurun does not know which torch bridge {bridge} needs"), fix);
    };
    if !torch.split('.').take(2).eq(wanted.split('.').take(2)) {
        return rule.fail(
            format!("bridge {bridge} needs Intel's torch {wanted}, but pip replaced it with {torch}"),
            restore_torch,
        );
    }
    // Intel's builds are marked as in 2.6.0+hpu.1.21.4 or 2.2.0a0+git8964477.
    if !torch.contains("hpu") && !torch.contains("git") {
        return rule.warn(
            format!("torch {torch} is a stock build, not Intel's, so bridge {bridge} cannot use lazy mode"),
            restore_torch,
        );
    }
    rule.pass(format!("bridge {bridge} matches torch {torch}"))
}

pub fn torch(python: &Result<Interpreter>) -> Line {
    let rule = Rule("torch");
    match python {
        Err(error) => rule.warn(error.message.clone(), error.fix.clone().unwrap_or_default()),
        Ok(Interpreter { executable, version, torch: Some(torch), .. }) => {
            rule.pass(format!("torch {torch} in Python {version} ({})", executable.display()))
        }
        Ok(Interpreter { executable, .. }) => rule.fail(
            format!("{} has no torch", executable.display()),
            "activate the environment that has PyTorch, or pass --python PATH",
        ),
    }
}

pub fn mpi(found: Result<String>, ranks: usize) -> Line {
    let rule = Rule("mpi");
    match found {
        Ok(description) => rule.pass(description),
        Err(error) if ranks > 1 => rule.failed_with(error),
        Err(error) => rule.warn(error.message, error.fix.unwrap_or_default()),
    }
}
