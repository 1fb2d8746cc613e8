// SPDX-License-Identifier: GPL-2.0
/* Buffers of pages: a program's, pinned, or the module's own, between two stages. */
#include <linux/highmem.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "flow.h"

static int make_list(struct flow_buffer *buffer, u32 offset, u32 size)
{
	u32 count = DIV_ROUND_UP(offset + size, PAGE_SIZE);

	*buffer = (struct flow_buffer){.offset = offset, .capacity = size};
	buffer->pages = kvmalloc_array(count, sizeof(*buffer->pages), GFP_KERNEL_ACCOUNT);
	return buffer->pages ? count : -ENOMEM;
}

int flow_buffer_pin(struct flow_buffer *buffer, u64 address, u32 size, bool is_written)
{
	int wanted = make_list(buffer, offset_in_page(address), size), pinned;

	if (wanted < 0)
		return wanted;
	buffer->is_users = true;
	buffer->is_written = is_written;
	pinned = pin_user_pages_fast(address & PAGE_MASK, wanted, is_written ? FOLL_WRITE : 0,
				     buffer->pages);
	buffer->count = max(pinned, 0);
	return pinned == wanted ? 0 : -EFAULT;
}

int flow_buffer_make(struct flow_buffer *buffer, u32 size)
{
	int wanted = make_list(buffer, 0, size);

	if (wanted < 0)
		return wanted;
	/* Zeroed, in case a driver reports more than it wrote. */
	for (; buffer->count < wanted; buffer->count++) {
		buffer->pages[buffer->count] = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
		if (!buffer->pages[buffer->count])
			return -ENOMEM;
	}
	return 0;
}

void flow_buffer_free(struct flow_buffer *buffer)
{
	if (buffer->is_users)
		unpin_user_pages_dirty_lock(buffer->pages, buffer->count, buffer->is_written);
	for (u32 i = 0; !buffer->is_users && i < buffer->count; i++) {
		clear_highpage(buffer->pages[i]);
		__free_page(buffer->pages[i]);
	}
	kvfree(buffer->pages);
}

u32 flow_buffer_piece(const struct flow_buffer *buffer, u32 at, u32 most, struct page **page,
		      u32 *offset)
{
	struct page **pages = buffer->pages + (buffer->offset + at) / PAGE_SIZE;
	u32 size;

	*page = *pages;
	*offset = offset_in_page(buffer->offset + at);
	size = PAGE_SIZE - *offset;
	for (; size < most && page_to_pfn(pages[1]) == page_to_pfn(pages[0]) + 1; pages++)
		size += PAGE_SIZE;
	return min(size, most);
}

/* On x86-64 every page is mapped, and neighbours stay neighbours. */
static void *piece_address(const struct flow_buffer *buffer, u32 at, u32 most, u32 *size)
{
	struct page *page;
	u32 offset;

	*size = flow_buffer_piece(buffer, at, most, &page, &offset);
	return page_address(page) + offset;
}

void flow_buffer_read(const struct flow_buffer *buffer, u32 at, void *bytes, u32 size)
{
	for (u32 done = 0, part; done < size; done += part) {
		void *from = piece_address(buffer, at + done, size - done, &part);

		memcpy(bytes + done, from, part);
	}
}

void flow_buffer_write(const struct flow_buffer *buffer, u32 at, const void *bytes, u32 size)
{
	for (u32 done = 0, part; done < size; done += part) {
		void *to = piece_address(buffer, at + done, size - done, &part);

		if (bytes)
			memmove(to, bytes + done, part);
		else
			memset(to, 0, part);
	}
}

int flow_buffer_list(const struct flow_buffer *buffer, u32 at, u32 size, struct sg_table *table)
{
	u32 offset = offset_in_page(buffer->offset + at);

	return sg_alloc_table_from_pages(table, buffer->pages + (buffer->offset + at) / PAGE_SIZE,
					 DIV_ROUND_UP(offset + size, PAGE_SIZE), offset, size,
					 GFP_KERNEL);
}

void *flow_buffer_map(const struct flow_buffer *buffer, u32 size)
{
	return vmap(buffer->pages, DIV_ROUND_UP(buffer->offset + size, PAGE_SIZE), VM_MAP,
		    PAGE_KERNEL);
}
