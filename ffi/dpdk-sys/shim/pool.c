/* Mempool drivers that are stacks, one unsynchronized and one locked. DPDK's drivers are fast only with a
 * per-lcore cache, and any thread may poll our queues. LIFO order also keeps the mbufs in use in
 * the CPU cache. */

#include "shim.h"

#include <unistd.h>

#include <rte_malloc.h>
#include <rte_spinlock.h>

struct stack {
	/* Stored atomically, because other threads read it for statistics. */
	unsigned len;
	/* Used only by `shared_stack_ops`. */
	rte_spinlock_t lock;
	void *objects[];
};

static int stack_alloc(struct rte_mempool *pool)
{
	size_t size = sizeof(struct stack) + pool->size * sizeof(void *);

	pool->pool_data = rte_zmalloc_socket(NULL, size, RTE_CACHE_LINE_SIZE, pool->socket_id);
	return pool->pool_data ? 0 : -ENOMEM;
}

static void stack_free(struct rte_mempool *pool)
{
	rte_free(pool->pool_data);
}

static int stack_push(struct rte_mempool *pool, void *const *objects, unsigned count)
{
	struct stack *stack = pool->pool_data;
	unsigned len = stack->len;

	if (unlikely(count > pool->size - len))
		return -ENOBUFS;
	while (count)
		stack->objects[len++] = objects[--count];
	__atomic_store_n(&stack->len, len, __ATOMIC_RELAXED);
	return 0;
}

static int stack_pop(struct rte_mempool *pool, void **objects, unsigned count)
{
	struct stack *stack = pool->pool_data;
	unsigned len = stack->len;

	if (unlikely(count > len))
		return -ENOBUFS;
	while (count--)
		*objects++ = stack->objects[--len];
	__atomic_store_n(&stack->len, len, __ATOMIC_RELAXED);
	return 0;
}

unsigned rnic_pool_get_free_count(const struct rte_mempool *pool)
{
	const struct stack *stack = pool->pool_data;

	return __atomic_load_n(&stack->len, __ATOMIC_RELAXED);
}

static const struct rte_mempool_ops stack_ops = {
	.name = "rnic_stack",
	.alloc = stack_alloc,
	.free = stack_free,
	.enqueue = stack_push,
	.dequeue = stack_pop,
	.get_count = rnic_pool_get_free_count,
};

RTE_MEMPOOL_REGISTER_OPS(stack_ops);

static int shared_stack_push(struct rte_mempool *pool, void *const *objects, unsigned count)
{
	struct stack *stack = pool->pool_data;
	int status;

	rte_spinlock_lock(&stack->lock);
	status = stack_push(pool, objects, count);
	rte_spinlock_unlock(&stack->lock);
	return status;
}

static int shared_stack_pop(struct rte_mempool *pool, void **objects, unsigned count)
{
	struct stack *stack = pool->pool_data;
	int status;

	rte_spinlock_lock(&stack->lock);
	status = stack_pop(pool, objects, count);
	rte_spinlock_unlock(&stack->lock);
	return status;
}

static const struct rte_mempool_ops shared_stack_ops = {
	.name = "rnic_shared_stack",
	.alloc = stack_alloc,
	.free = stack_free,
	.enqueue = shared_stack_push,
	.dequeue = shared_stack_pop,
	.get_count = rnic_pool_get_free_count,
};

RTE_MEMPOOL_REGISTER_OPS(shared_stack_ops);

static void free_packed(struct rte_mempool_memhdr *chunk __rte_unused, void *memory)
{
	rte_free(memory);
}

/* af_xdp registers a UMEM of `pool->size` times the object size, starting at the first page, so
 * the objects must be contiguous. */
static int populate_packed(struct rte_mempool *pool)
{
	size_t size = (size_t)pool->size * (pool->header_size + pool->elt_size + pool->trailer_size);
	void *memory = rte_malloc_socket(NULL, size, getpagesize(), pool->socket_id);
	int added;

	if (!memory)
		return -ENOMEM;
	added = rte_mempool_populate_iova(pool, memory, RTE_BAD_IOVA, size, free_packed, memory);
	if (added <= 0)
		rte_free(memory);
	return added;
}

struct rte_mempool *rnic_pool_create(const char *name, unsigned count, uint16_t data_room,
				     int socket, bool dma, bool shared)
{
	unsigned flags = dma ? 0 : RTE_MEMPOOL_F_NO_IOVA_CONTIG | RTE_MEMPOOL_F_NO_SPREAD;
	struct rte_mempool *pool =
		rte_mempool_create_empty(name, count, sizeof(struct rte_mbuf) + data_room, 0,
					 sizeof(struct rte_pktmbuf_pool_private), socket, flags);
	struct rte_pktmbuf_pool_private private = { .mbuf_data_room_size = data_room };

	if (!pool)
		return NULL;
	rte_pktmbuf_pool_init(pool, &private);
	if (rte_mempool_set_ops_byname(pool, shared ? shared_stack_ops.name : stack_ops.name, NULL) < 0 ||
	    (dma ? rte_mempool_populate_default(pool) : populate_packed(pool)) != (int)count) {
		rte_mempool_free(pool);
		return NULL;
	}
	rte_mempool_obj_iter(pool, rte_pktmbuf_init, NULL);
	return pool;
}
