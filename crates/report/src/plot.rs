//! Line plots as SVG. Names stay out of the drawing, in the page's own legend.

use std::ops::Range;

use hpurun_study::Metrics;
use plotters::prelude::*;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const GUIDE: RGBColor = RGBColor(138, 148, 160);
/// More than the drawing has pixels across.
const MAX_POINTS: usize = 1000;
const MAX_MARKED_POINTS: usize = 30;

pub struct Plot {
    pub title: &'static str,
    /// Its values are whole numbers.
    pub x_axis: &'static str,
    pub y_axis: &'static str,
    pub from_zero: bool,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
    /// Drawn dashed and grey, since it is no measurement.
    pub is_guide: bool,
}

impl Line {
    pub fn new(name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        // Axes cannot be laid out over values near the end of a float's range.
        let all: Vec<_> = points.into_iter().filter(|(x, y)| x.abs() < 1e30 && y.abs() < 1e30).collect();
        // The highest of each stretch, so that a spike is not thinned away.
        let stretches = all.chunks(all.len().div_ceil(MAX_POINTS).max(1));
        let points =
            stretches.filter_map(|stretch| stretch.iter().max_by(|a, b| a.1.total_cmp(&b.1))).copied();
        Self { name: name.into(), points: points.collect(), is_guide: false }
    }
}

fn colour(index: usize, line: &Line) -> RGBColor {
    if line.is_guide { GUIDE } else { COLOURS[index % COLOURS.len()] }
}

pub fn css_colour(index: usize, line: &Line) -> String {
    let RGBColor(red, green, blue) = colour(index, line);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Loss, accuracy and speed, with a line for each run.
pub fn learning_curves(runs: &[(String, &Metrics)]) -> Vec<Plot> {
    let loss = |(name, metrics): &(String, &Metrics)| {
        Line::new(name, metrics.steps.iter().filter_map(|step| Some((step.step as f64, step.loss?))))
    };
    let accuracy = |(name, metrics): &(String, &Metrics)| {
        Line::new(name, metrics.tests.iter().map(|test| (test.epoch.into(), 100.0 * test.accuracy())))
    };
    let speed = |(name, metrics): &(String, &Metrics)| {
        Line::new(
            name,
            metrics.steps.iter().filter_map(|step| Some((step.step as f64, step.examples_per_second()?))),
        )
    };
    vec![
        Plot {
            title: "Training loss",
            x_axis: "step",
            y_axis: "loss",
            from_zero: true,
            lines: runs.iter().map(loss).collect(),
        },
        Plot {
            title: "Test accuracy",
            x_axis: "epoch",
            y_axis: "%",
            from_zero: false,
            lines: runs.iter().map(accuracy).collect(),
        },
        Plot {
            title: "Mean speed since the warm-up",
            x_axis: "step",
            y_axis: "examples/s",
            from_zero: true,
            lines: runs.iter().map(speed).collect(),
        },
    ]
}

/// The values' range with a margin, and never an empty one.
fn span(values: impl Iterator<Item = f64> + Clone) -> Option<Range<f64>> {
    let (low, high) = values.clone().reduce(f64::min).zip(values.reduce(f64::max))?;
    let is_flat = high - low <= 1e-6 * high.abs().max(1.0);
    let margin = if is_flat { (0.01 * high.abs()).max(1.0) } else { 0.04 * (high - low) };
    Some(if low == 0.0 { 0.0 } else { low - margin }..high + margin)
}

impl Plot {
    /// `None` if there is nothing to draw.
    pub fn svg(&self) -> Option<String> {
        let points = self.lines.iter().flat_map(|line| &line.points);
        let across = span(points.clone().map(|point| point.0))?;
        let up = span(points.map(|point| point.1).chain(self.from_zero.then_some(0.0)))?;
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (520, 300)).into_drawing_area();
            let mut chart = (ChartBuilder::on(&area).margin(10).x_label_area_size(40).y_label_area_size(58))
                .build_cartesian_2d(across, up)
                .ok()?;
            let whole = |x: &f64| {
                if (x - x.round()).abs() < 1e-6 { format!("{:.0}", x.abs()) } else { String::new() }
            };
            (chart.configure_mesh().x_desc(self.x_axis).y_desc(self.y_axis).x_labels(9).y_labels(7))
                .x_label_formatter(&whole)
                .max_light_lines(0)
                .bold_line_style(RGBColor(232, 236, 240))
                .axis_style(GUIDE)
                .label_style(("sans-serif", 15))
                .draw()
                .ok()?;
            for (index, line) in self.lines.iter().enumerate() {
                let (points, style) = (line.points.clone(), colour(index, line).filled().stroke_width(2));
                let mark = if points.len() <= MAX_MARKED_POINTS { 3 } else { 0 };
                match line.is_guide {
                    true => chart.draw_series(DashedLineSeries::new(points, 6, 5, style)).ok()?,
                    false => chart.draw_series(LineSeries::new(points, style).point_size(mark)).ok()?,
                };
            }
            area.present().ok()?;
        }
        Some(svg)
    }
}
