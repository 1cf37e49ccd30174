use hpurun_core::Model;
use hpurun_data::{Examples, PIXELS};

use crate::model;

/// One rank's input to one pass, ready for the model.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// 28 x 28 normalised values per row.
    pub images: Vec<f32>,
    /// One per row.
    pub labels: Vec<i64>,
    /// What each row's loss is multiplied by before they are summed. Padding has 0.
    pub weights: Vec<f32>,
}

impl Batch {
    /// Takes the examples at `indices`, and pads with blank images up to `rows`.
    pub fn gather(model: Model, examples: &Examples, indices: &[usize], rows: usize, weight: f32) -> Self {
        let values: [f32; 256] = std::array::from_fn(|pixel| model::input_value(model, pixel as u8));
        let mut images = Vec::with_capacity(rows * PIXELS);
        for &index in indices {
            images.extend(
                examples.pixels[index * PIXELS..][..PIXELS].iter().map(|&pixel| values[usize::from(pixel)]),
            );
        }
        let mut labels: Vec<_> = indices.iter().map(|&index| examples.labels[index].into()).collect();
        let mut weights = vec![weight; indices.len()];
        images.resize(rows * PIXELS, 0.0);
        labels.resize(rows, 0);
        weights.resize(rows, 0.0);
        Self { images, labels, weights }
    }
}
