//! Executes a control request on an open volume, in a server or in the command's own process.

mod backup;
mod changes;

use sluicebox_control::response::{Empty, HeaderReport};
use sluicebox_control::{Request, Response};

use crate::error::{Error, Result};
use crate::open::OpenVolume;
use crate::reports::{build_keys_report, build_verify_report};
pub use changes::{OnProgress, grow_region};

/// Returns the variant of [`Response`] that has the name of the variant of `request`.
pub fn handle_request(
    open_volume: &OpenVolume,
    request: &Request,
    on_progress: OnProgress,
) -> Result<Response> {
    let OpenVolume { volume, image, counter_path, .. } = open_volume;
    Ok(match request {
        Request::Status(_) => Response::Status(open_volume.get_status()),
        Request::Verify(_) => {
            let report =
                volume.verify(on_progress).map_err(|error| image.add_path_context(error))?;
            Response::Verify(build_verify_report(&report, counter_path.is_some()))
        }
        Request::Switch(request) => {
            Response::Switch(changes::switch_cipher(open_volume, request, on_progress)?)
        }
        Request::RegionAdd(request) => {
            Response::RegionAdd(changes::add_region(open_volume, request)?)
        }
        Request::RegionRemove(request) => {
            open_volume.find_region(&request.name)?.remove()?;
            Response::RegionRemove(Empty {})
        }
        Request::MirrorAdd(request) => {
            Response::MirrorAdd(changes::add_mirror(open_volume, request, on_progress)?)
        }
        Request::MirrorRemove(request) => {
            Response::MirrorRemove(changes::remove_mirror(open_volume, &request.region)?)
        }
        Request::Backup(request) => {
            Response::Backup(backup::write_backup(open_volume, request, on_progress)?)
        }
        Request::Grow(request) => Response::Grow(changes::grow_region(open_volume, request)?),
        Request::Rekey(request) => {
            Response::Rekey(changes::rekey_volume(volume, request, on_progress)?)
        }
        Request::Panic(_) => Response::Panic(changes::destroy_mirror_keys(open_volume)?),
        Request::Header(_) => Response::Header(HeaderReport { header: volume.sealed_header()? }),
        Request::KeyList(_) => Response::KeyList(build_keys_report(volume.keys())),
        Request::KeyChange(request) => {
            volume.change_keys(&request.key_change)?;
            Response::KeyChange(build_keys_report(volume.keys()))
        }
        Request::Erase(request) => {
            volume.erase(&request.key_change)?;
            Response::Erase(Empty {})
        }
        Request::Server(_) | Request::Stop(_) | Request::Events(_) => {
            return Err(Error::failure("the volume is not being served"));
        }
    })
}
