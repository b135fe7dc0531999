//! Bar charts as SVG. The background is transparent, and every colour is legible on light and dark pages.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const FOREGROUND_COLOUR: RGBColor = RGBColor(0x72, 0x7c, 0x89);
const SERIES_COLOURS: [RGBColor; 2] = [RGBColor(0x2f, 0x81, 0xf7), RGBColor(0xd0, 0x7a, 0x1e)];

// In pixels.
const WIDTH: u32 = 840;
const LABEL_WIDTH: u32 = 250;
const HEADER_HEIGHT: u32 = 54;
const AXIS_HEIGHT: u32 = 36;
const BAR_HEIGHT: u32 = 15;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One chart of horizontal bars.
pub struct Panel {
    /// The heading above the bars.
    pub title: String,
    /// The names of one or two series.
    pub series: Vec<&'static str>,
    /// For each row, its label and one value per series.
    pub rows: Vec<(String, Vec<f64>)>,
    /// A value to mark with a vertical line.
    pub reference: Option<f64>,
}

/// Writes `panels` to the SVG file `path`, from top to bottom.
pub fn write_chart(path: &Path, panels: &[Panel]) -> Result<()> {
    let root = SVGBackend::new(path, (WIDTH, panels.iter().map(Panel::height).sum()));
    let root = root.into_drawing_area();
    let mut rest = root.clone();
    for panel in panels {
        let area;
        (area, rest) = rest.split_vertically(panel.height());
        panel.draw_header(&area)?;
        panel.draw_bars(&area)?;
    }
    root.present().with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("wrote {}", path.display());
    Ok(())
}

impl Panel {
    /// Each row takes one slot per bar, and one slot as a gap.
    fn slot_count(&self) -> usize {
        self.rows.len() * (self.series.len() + 1)
    }

    fn height(&self) -> u32 {
        HEADER_HEIGHT + self.slot_count() as u32 * BAR_HEIGHT + AXIS_HEIGHT
    }

    fn draw_header(&self, area: &Area) -> Result<()> {
        area.draw_text(&self.title, &create_text_style(20, HPos::Left), (10, 16))?;
        for (index, (name, colour)) in (0..).zip(self.series.iter().zip(SERIES_COLOURS)) {
            let x = LABEL_WIDTH as i32 + index * 200;
            area.draw(&Rectangle::new([(x, 35), (x + 12, 47)], colour.filled()))?;
            area.draw_text(name, &create_text_style(16, HPos::Left), (x + 18, 41))?;
        }
        Ok(())
    }

    fn draw_bars(&self, area: &Area) -> Result<()> {
        let values = self.rows.iter().flat_map(|(_, values)| values).chain(&self.reference);
        let (end, bottom) =
            (values.copied().fold(0.0, f64::max) * 1.1, -(self.slot_count() as f64));
        let mut chart = ChartBuilder::on(area)
            .margin_top(HEADER_HEIGHT)
            .margin_left(LABEL_WIDTH)
            .margin_right(20)
            .x_label_area_size(AXIS_HEIGHT)
            .build_cartesian_2d(0.0..end, bottom..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .axis_style(FOREGROUND_COLOUR)
            .label_style(create_text_style(15, HPos::Center));
        mesh.x_label_formatter(&|value| format!("{}", *value as f32)).draw()?;

        let plot = chart.plotting_area();
        for (index, (label, values)) in self.rows.iter().enumerate() {
            let top = -0.5 - (index * (values.len() + 1)) as f64;
            let label = Text::new(label.clone(), (-8, 0), create_text_style(16, HPos::Right));
            plot.draw(&(EmptyElement::at((0.0, top - values.len() as f64 / 2.0)) + label))?;
            for (slot, (&value, colour)) in values.iter().zip(SERIES_COLOURS).enumerate() {
                let top = top - slot as f64;
                plot.draw(&Rectangle::new([(0.0, top), (value, top - 0.9)], colour.filled()))?;
                let decimals = if value < 100.0 { 2 } else { 0 };
                let value_label = Text::new(
                    format!("{value:.decimals$}"),
                    (5, 0),
                    create_text_style(15, HPos::Left),
                );
                plot.draw(&(EmptyElement::at((value, top - 0.5)) + value_label))?;
            }
        }
        if let Some(value) = self.reference {
            plot.draw(&PathElement::new([(value, 0.0), (value, bottom)], FOREGROUND_COLOUR))?;
        }
        Ok(())
    }
}

fn create_text_style(size: u32, alignment: HPos) -> TextStyle<'static> {
    ("sans-serif", size)
        .into_font()
        .color(&FOREGROUND_COLOUR)
        .pos(Pos::new(alignment, VPos::Center))
}
