//! A mean and its confidence interval.

use serde::Serialize;

/// Two-sided 95% points of Student's t, from one degree of freedom up.
const STUDENT: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// Half of the 95% confidence interval. One sample gives none.
    pub ci95: Option<f64>,
}

impl Estimate {
    pub fn of(samples: &[f64]) -> Self {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        let student =
            |index: usize| STUDENT.get(index).copied().unwrap_or(1.96 + 2.6 / (count - 1.0));
        let error = (squares / (count - 1.0) / count).sqrt();
        Self { mean, ci95: samples.len().checked_sub(2).map(|index| student(index) * error) }
    }
}
