//! The progress bar. It shows only if standard error is a terminal, and has no thread, so it is
//! drawn only when a measurement has time for it.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The time between redraws: short enough for the bar to look smooth.
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Progress {
    bar: ProgressBar,
    /// The length of each step.
    step: Duration,
    steps_started: u32,
    next_draw: Duration,
}

impl Progress {
    pub(crate) fn new(steps: usize, step: Duration) -> Self {
        let style = ProgressStyle::with_template("{msg:24} [{bar:40}] {percent:>3}%");
        let bar = ProgressBar::new(steps as u64 * step.as_millis() as u64)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, step, steps_started: 0, next_draw: Duration::ZERO }
    }

    pub(crate) fn start(&mut self, what: String) {
        self.steps_started += 1;
        self.draw(Duration::ZERO);
        self.bar.set_message(what);
    }

    /// Redraws the bar if that is due. `elapsed` counts from the start of the step.
    #[inline]
    pub(crate) fn show(&mut self, elapsed: Duration) {
        if elapsed >= self.next_draw {
            self.draw(elapsed);
        }
    }

    #[cold]
    fn draw(&mut self, elapsed: Duration) {
        self.next_draw = elapsed + REDRAW_INTERVAL;
        let done = self.step * (self.steps_started - 1) + elapsed.min(self.step);
        self.bar.set_position(done.as_millis() as u64);
    }
}
