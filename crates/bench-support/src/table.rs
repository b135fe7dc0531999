//! Markdown tables on standard output. The first column is text, and the others are right-aligned numbers.

/// Prints a blank line and the header of a table. `title` heads the first column.
pub fn print_header<'a>(title: &str, columns: impl IntoIterator<Item = &'a str>) {
    let columns = Vec::from_iter(columns.into_iter().map(str::to_owned));
    let rule = "--:|".repeat(columns.len());
    println!();
    print_row(title, columns);
    println!("|---|{rule}");
}

/// Prints one row. `title` goes in the first column.
pub fn print_row(title: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {title} | {} |", Vec::from_iter(cells).join(" | "));
}

/// Formats `value` with `decimals` decimal places, or as `-` if it is `None`.
pub fn format_cell(value: impl Into<Option<f64>>, decimals: usize) -> String {
    value.into().map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}

/// Formats whether a target is met.
pub fn format_verdict(is_met: bool) -> String {
    if is_met { "yes" } else { "no" }.to_owned()
}
