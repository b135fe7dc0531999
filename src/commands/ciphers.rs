//! `sluicebox ciphers`.

use serde::Serialize;
use sluicebox_service::cipher::{CipherSpeed, measure_speed};
use sluicebox_service::{CipherId, Result};

use crate::ui::UI;
use crate::ui::log::print_info;
use crate::ui::output::{print_json, print_table};

const MIB: f64 = (1 << 20) as f64;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Add each cipher's speed and CPU time on one core of this machine
    #[arg(long)]
    bench: bool,
}

#[derive(Serialize)]
struct CipherInfo {
    name: &'static str,
    class: String,
    key_bits: u16,
    relative_rounds: f32,
    output_randomization: u8,
    no_expansion: u8,
    auto: bool,
    #[serde(flatten)]
    speed: Option<CipherSpeed>,
}

pub fn run(args: &Args) -> Result<()> {
    let ciphers: Vec<_> = {
        let _spinner = args.bench.then(|| UI.start_spinner("Measuring"));
        CipherId::all().map(|cipher| CipherInfo::new(cipher, args.bench)).collect()
    };
    if args.json {
        return print_json(&ciphers);
    }
    let mut titles = vec!["Cipher", "Class", "Key bits", "Rounds", "Randomization", "No expansion"];
    if args.bench {
        titles.extend(["Seal MiB/s", "Open MiB/s", "CPU s/GiB"]);
    }
    print_table(&titles, ciphers.iter().map(CipherInfo::format_row))?;
    print_info(format_args!("Higher scores are better. Here, auto is {}.", CipherId::auto()));
    Ok(())
}

impl CipherInfo {
    fn new(cipher: CipherId, bench: bool) -> Self {
        let scores = cipher.scores();
        Self {
            name: cipher.name(),
            class: cipher.class().to_string(),
            key_bits: cipher.key_bits(),
            relative_rounds: scores.relative_rounds,
            output_randomization: scores.output_randomization,
            no_expansion: scores.no_expansion,
            auto: cipher == CipherId::auto(),
            speed: bench.then(|| measure_speed(cipher)),
        }
    }

    fn format_row(&self) -> Vec<String> {
        let mut row = vec![
            self.name.to_owned(),
            self.class.clone(),
            self.key_bits.to_string(),
            self.relative_rounds.to_string(),
            self.output_randomization.to_string(),
            self.no_expansion.to_string(),
        ];
        if let Some(speed) = &self.speed {
            row.push(format!("{:.0}", speed.seal_bytes_per_second / MIB));
            row.push(format!("{:.0}", speed.open_bytes_per_second / MIB));
            row.push(format!("{:.3}", speed.cpu_seconds_per_gib));
        }
        row
    }
}
