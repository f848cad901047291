# shellcheck shell=bash
# Building images, and copying them to the nodes. Sourced by cluster.sh.

# One archive, in `docker save` format, with localhost/pause:1 (which holds
# each pod's namespaces) and localhost/busybox:1 (handy in tests).
make_builtin_images() {
  local dir=$RUN/builtin-images applet digest
  mkdir -p "$dir"/root/{bin,etc}
  mkdir -m 1777 "$dir/root/tmp"
  cp /bin/busybox "$dir/root/bin/"
  for applet in $(/bin/busybox --list | grep -vx busybox); do
    ln -s busybox "$dir/root/bin/$applet"
  done
  tar -C "$dir/root" -cf "$dir/layer.tar" .
  digest=$(sha256sum "$dir/layer.tar" | cut -d' ' -f1)

  image_config() {
    cat <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": $1},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
JSON
  }
  image_config '["sleep", "inf"]' >"$dir/pause.json"
  image_config '["sh"]' >"$dir/busybox.json"
  cat >"$dir/manifest.json" <<JSON
[{"Config": "pause.json", "RepoTags": ["localhost/pause:1"], "Layers": ["layer.tar"]},
 {"Config": "busybox.json", "RepoTags": ["localhost/busybox:1"], "Layers": ["layer.tar"]}]
JSON
  tar -C "$dir" -cf "$dir.tar" manifest.json pause.json busybox.json layer.tar
}

# buildah with its own store, its mounts kept from the host, and RUN steps in a
# plain chroot on the host's network.
cmd_buildah() {
  BUILDAH_ISOLATION=chroot unshare --mount buildah --storage-driver overlay \
    --root "$IMAGES/store" --runroot "$IMAGES/run" "$@"
}

cmd_load_image() {
  local image=${1:?usage: cluster.sh load-image IMAGE} oci=$IMAGES/oci node manifest tmp imports=()
  init_pid >/dev/null || die "the cluster is not up"
  if [[ -f $image ]]; then
    for node in "$RUN"/node-?; do node_ctr "$node" images import "$image"; done
    return
  fi
  [[ $image == localhost/*:* ]] || die "not a file, nor like localhost/NAME:TAG: $image"

  # Export to a directory that keeps its layers between calls, then send each
  # node only the layers it lacks: a new top layer on a large base is quick.
  # (`buildah push` would compress every layer again on each call.)
  unshare --mount skopeo copy --quiet --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$IMAGES/store+$IMAGES/run]$image" "oci:$oci:$image"
  tmp=$(mktemp -d -p "$RUN")
  jq --arg name "$image" \
    '.manifests |= map(select(.annotations["org.opencontainers.image.ref.name"] == $name))' \
    "$oci/index.json" >"$tmp/index.json"
  manifest=$(jq -r '.manifests[0].digest' "$tmp/index.json")
  jq -r --arg manifest "$manifest" '$manifest, .config.digest, .layers[].digest' \
    "$oci/blobs/${manifest/://}" | sort -u >"$tmp/needed"
  for node in "$RUN"/node-?; do
    node_ctr "$node" content list --quiet | sort | comm -23 "$tmp/needed" - |
      sed 's|^sha256:|blobs/sha256/|' >"$tmp/${node##*/}"
    tar -c -C "$tmp" index.json -C "$oci" oci-layout -T "$tmp/${node##*/}" |
      node_ctr "$node" images import - &
    imports+=($!)
  done
  for node in "${imports[@]}"; do wait "$node"; done
  rm -r "$tmp"
}
