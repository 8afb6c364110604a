/* At exit OpenBLAS would unmap its buffers and forget its kernels, under any thread that still
   computes. The plugin is never unloaded, so the link leaves those destructors out. */
SECTIONS {
  /DISCARD/ : { *libopenblas*.a:*(.fini_array .fini_array.* .dtors .dtors.*) }
}
INSERT AFTER .text;
