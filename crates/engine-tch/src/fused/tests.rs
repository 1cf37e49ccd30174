//! The kernels against libtorch, with each instruction set that this CPU has.

use hpurun_core::Model;
use hpurun_train::model;
use tch::{Device, Kind};

use super::*;
use crate::autograd::Autograd;

const SEED: u64 = 7;

fn store(layout: fn(&TensorSpec) -> Layout) -> Store {
    let mut store = Store::new(Model::Cnn, Device::Cpu, layout).unwrap();
    store.load(&model::initial_state(Model::Cnn, 1)).unwrap();
    store
}

/// Noise up to the edges, in which every place counts, with a blank patch, in which pooling meets ties.
fn batch(rows: usize) -> Batch {
    let mut state = rows as u32;
    let pixel = |index: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let blank = (5..14).contains(&(index % 28)) && (5..14).contains(&(index / 28 % 28));
        model::input_value(Model::Cnn, if blank { 0 } else { (state >> 24) as u8 })
    };
    Batch {
        images: (0..rows * 28 * 28).map(pixel).collect(),
        labels: (0..rows as i64).map(|row| row * 3 % 10).collect(),
        weights: (0..rows).map(|row| ((row + 1) % 3) as f32 / rows as f32).collect(),
    }
}

/// The length of the difference, over the length of what is expected.
fn error(found: &Tensor, expected: &Tensor) -> f64 {
    ((found.flatten(0, -1) - expected.flatten(0, -1)).norm() / expected.norm()).double_value(&[])
}

/// libtorch's loss and gradients, with the kernels' dropout masks.
fn reference(batch: &Batch, precision: Precision, dropout: bool) -> (Tensor, Store) {
    let same_masks = |values: Tensor, share: f64| {
        let layer = Dropout::of_layers(dropout.then_some(SEED))[usize::from(share == 0.5)];
        let (rows, width) = values.size2()?;
        let mask = |row| (0..width).map(move |index| layer.of_row(row as usize).keeps(index as u32));
        let mask = Tensor::from_slice(&(0..rows).flat_map(mask).collect::<Vec<_>>());
        // The kernels count channels innermost.
        let mask = mask.view([rows, -1, if share == 0.5 { 1 } else { 64 }]).transpose(1, 2).flatten(1, -1);
        Ok(values * mask / if dropout { 1.0 - share } else { 1.0 })
    };
    let store = store(Layout::channels_last);
    let plain = Autograd { model: Model::Cnn, precision, dropout };
    (plain.backward_with(&store, batch, &same_masks).unwrap(), store)
}

fn assert_gradients_match(precision: Precision, tolerance: f64) {
    for dropout in [false, true] {
        let mut learners: Vec<_> =
            Level::available().map(|level| FusedCnn::new(level, 2, precision, dropout).unwrap()).collect();
        let mut fused = store(layout);
        // In this order, buffers grow, and are used again with an earlier batch's values in them.
        for batch in [5, 67, 1].map(batch) {
            let (expected_loss, expected) = reference(&batch, precision, dropout);
            for learner in &mut learners {
                let case =
                    format!("{}, {} rows, dropout {dropout}", learner.level.name(), batch.labels.len());
                let loss = learner.backward(&mut fused, &batch, SEED).unwrap();
                assert!(
                    error(&loss, &expected_loss) < tolerance / 50.0,
                    "{case}: {loss} for {expected_loss}"
                );
                for (found, expected) in fused.parameters.iter().zip(&expected.parameters) {
                    let error = error(&found.gradient, &expected.gradient);
                    // Now and then rounding decides between a window's two largest values, and a whole term moves.
                    let moved_terms = if found.name.starts_with("conv") { 0.03 } else { 0.0 };
                    assert!(error < tolerance + moved_terms, "{case}: {} is off by {error}", found.name);
                }
            }
        }
    }
}

#[test]
fn gradients_match_libtorch() {
    assert_gradients_match(Precision::Fp32, 2e-3);
}

#[test]
fn gradients_match_libtorch_under_autocast() {
    assert_gradients_match(Precision::Bf16, 0.2);
}

#[test]
fn logits_match_libtorch() {
    let batch = batch(IMAGES_AT_ONCE + 3);
    // Where libtorch rounds within a bf16 layer depends on the CPU.
    for (precision, tolerance) in [(Precision::Fp32, 1e-5), (Precision::Bf16, 1e-2)] {
        let mut plain = Autograd { model: Model::Cnn, precision, dropout: true };
        let expected = plain.predict(&mut store(Layout::channels_last), &batch).unwrap();
        for level in Level::available() {
            let found = FusedCnn::new(level, 2, precision, true).unwrap().predict(&mut store(layout), &batch);
            let error = error(&Tensor::from_slice(&found.unwrap()), &Tensor::from_slice(&expected));
            assert!(error < tolerance, "{} in {precision} is off by {error}", level.name());
        }
    }
}

#[test]
fn adadelta_matches_libtorch() {
    for level in Level::available() {
        let mut fused = FusedCnn::new(level, 2, Precision::Fp32, false).unwrap();
        let mut plain = Autograd { model: Model::Cnn, precision: Precision::Fp32, dropout: false };
        let (mut found, mut expected) = (store(layout), store(layout));
        for size in [1e-2, 0.0, 1e-5, 3.0] {
            let gradients =
                Tensor::arange(found.weights.numel() as i64, (Kind::Float, Device::Cpu)).sin() * size;
            found.gradients.copy_(&gradients);
            expected.gradients.copy_(&gradients);
            fused.update(&mut found, 0.7).unwrap();
            plain.update(&mut expected, 0.7).unwrap();
        }
        for (name, tensor) in &found.named {
            assert!(error(tensor, &expected.named[name]) < 1e-6, "{}: {name}", level.name());
        }
    }
}

#[test]
fn threads_and_vector_widths_change_no_bit() {
    let gradients = |level, threads| {
        let mut store = store(layout);
        let mut learner = FusedCnn::new(level, threads, Precision::Fp32, true).unwrap();
        let _ = learner.backward(&mut store, &batch(19), SEED).unwrap();
        store.gradients
    };
    let expected = gradients(Level::best(), 1);
    assert!(gradients(Level::best(), 5).equal(&expected));
    assert!(Level::available().skip(1).all(|level| gradients(level, 2).equal(&expected)));
}

#[test]
fn a_weight_that_is_not_a_number_reaches_the_loss() {
    for level in Level::available() {
        for name in ["conv1.weight", "conv2.weight", "fc1.bias"] {
            let mut store = store(layout);
            let _ = store.named[name].get(0).fill_(f64::NAN);
            let mut learner = FusedCnn::new(level, 1, Precision::Bf16, false).unwrap();
            assert!(
                learner.backward(&mut store, &batch(1), SEED).unwrap().double_value(&[]).is_nan(),
                "{name}"
            );
        }
    }
}

#[test]
fn rounding_matches_libtorch() {
    let ties = [0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff, 0x7f80_0000].map(f32::from_bits);
    let exact: Vec<_> = (0..u32::MAX)
        .step_by(65_521)
        .map(f32::from_bits)
        .filter(|value| value.is_normal())
        .chain(ties)
        .collect();
    let expected = store::values(&Tensor::from_slice(&exact).to_kind(Kind::BFloat16)).unwrap();
    assert!(exact.into_iter().map(elementwise::to_bf16).eq(expected));
}

#[test]
fn dropout_masks_are_fair_and_independent() {
    const DRAWS: u32 = 100_000;
    let mask = |seed, layer: usize, row| Dropout::of_layers(Some(seed))[layer].of_row(row);
    let share = |kept: &dyn Fn(u32) -> bool| {
        (0..DRAWS).filter(|&index| kept(index)).count() as f64 / f64::from(DRAWS)
    };
    let first = mask(1, 0, 0);
    assert!((share(&|index| first.keeps(index)) - 0.75).abs() < 0.006);
    for (other, shift, both) in [
        (mask(2, 0, 0), 0, 0.5625),
        (mask(1, 0, 1), 0, 0.5625),
        (mask(1, 1, 0), 0, 0.375),
        (first, 1, 0.5625),
        (first, 64, 0.5625),
    ] {
        assert!((share(&|index| first.keeps(index) && other.keeps(index + shift)) - both).abs() < 0.006);
    }
}
