; Drives any kernel over its elements, a tile at a time. Broadcast operands are first written out
; as tiles, and a ragged last tile goes through scratch memory, so a kernel is only ever one loop
; over whole vectors. Each thread calls @drive with the same launch.

; cursor, size, elements claimed at a time, kernel, number of arrays, arrays
%Launch = type { i64, i64, i64, ptr, i64, [0 x %Array] }
; role (0 read, 1 write, 2 broadcast), bytes per element, address, a broadcast's %Layout
%Array = type { i64, i64, ptr, ptr }
; period, rank, then size and stride of each axis, innermost first
%Layout = type { i64, i64, [0 x [2 x i64]] }

; Fills %want bytes by repeating the first %have.
define internal void @repeat(ptr %tile, i64 %have, i64 %want) nounwind {
entry:
  br label %test
test:
  %filled = phi i64 [%have, %entry], [%more, %copy]
  %short = icmp ult i64 %filled, %want
  br i1 %short, label %copy, label %done
copy:
  %left = sub i64 %want, %filled
  %length = call i64 @llvm.umin.i64(i64 %filled, i64 %left)
  %to = getelementptr i8, ptr %tile, i64 %filled
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %tile, i64 %length, i1 false)
  %more = add i64 %filled, %length
  br label %test
done:
  ret void
}

; Writes one period of a broadcast operand a run of the innermost axis at a time, then repeats it.
; Returns where the kernel finds the elements: in the source itself, if one run has them all.
define internal ptr @expand(ptr %tile, ptr %source, ptr %layout, i64 %item, i64 %first, i64 %count, i1 %ragged) nounwind {
entry:
  %period = load i64, ptr %layout
  %rank.at = getelementptr %Layout, ptr %layout, i64 0, i32 1
  %rank = load i64, ptr %rank.at
  %row.at = getelementptr %Layout, ptr %layout, i64 0, i32 2, i64 0, i64 0
  %row = load i64, ptr %row.at
  %step.at = getelementptr %Layout, ptr %layout, i64 0, i32 2, i64 0, i64 1
  %step = load i64, ptr %step.at
  %constant = icmp eq i64 %step, 0
  %distinct = call i64 @llvm.umin.i64(i64 %count, i64 %period)
  br label %run
run:
  %done = phi i64 [0, %entry], [%done.next, %write]
  %position = add i64 %first, %done
  br label %axis
axis:
  %a = phi i64 [0, %run], [%a.next, %axis]
  %rest = phi i64 [%position, %run], [%rest.next, %axis]
  %offset = phi i64 [0, %run], [%offset.next, %axis]
  %size.at = getelementptr %Layout, ptr %layout, i64 0, i32 2, i64 %a, i64 0
  %size = load i64, ptr %size.at
  %stride.at = getelementptr %Layout, ptr %layout, i64 0, i32 2, i64 %a, i64 1
  %stride = load i64, ptr %stride.at
  %digit = urem i64 %rest, %size
  %rest.next = udiv i64 %rest, %size
  %term = mul i64 %digit, %stride
  %offset.next = add i64 %offset, %term
  %a.next = add i64 %a, 1
  %more.axes = icmp ult i64 %a.next, %rank
  br i1 %more.axes, label %axis, label %copy
copy:
  %column = urem i64 %position, %row
  %row.left = sub i64 %row, %column
  %tile.left = sub i64 %distinct, %done
  %length = call i64 @llvm.umin.i64(i64 %row.left, i64 %tile.left)
  %length.bytes = mul i64 %length, %item
  %read.bytes = select i1 %constant, i64 %item, i64 %length.bytes
  %from.bytes = mul i64 %offset.next, %item
  %from = getelementptr i8, ptr %source, i64 %from.bytes
  %covers = icmp eq i64 %length, %count
  %needs.tile = or i1 %constant, %ragged
  %in.place = select i1 %needs.tile, i1 false, i1 %covers
  br i1 %in.place, label %direct, label %write
direct:
  ret ptr %from
write:
  %to.bytes = mul i64 %done, %item
  %to = getelementptr i8, ptr %tile, i64 %to.bytes
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %read.bytes, i1 false)
  call void @repeat(ptr %to, i64 %read.bytes, i64 %length.bytes)
  %done.next = add i64 %done, %length
  %more.runs = icmp ult i64 %done.next, %distinct
  br i1 %more.runs, label %run, label %finish
finish:
  %have = mul i64 %distinct, %item
  %want = mul i64 %count, %item
  call void @repeat(ptr %tile, i64 %have, i64 %want)
  ret ptr %tile
}

; Gives the address at which the kernel finds one array's part of a tile. With %finishing, it
; instead copies a ragged tile's result out of scratch memory.
define internal ptr @stage(ptr %array, ptr %scratch, i64 %first, i64 %count, i1 %ragged, i1 %finishing) nounwind {
entry:
  %fields = load %Array, ptr %array
  %role = extractvalue %Array %fields, 0
  %item = extractvalue %Array %fields, 1
  %base = extractvalue %Array %fields, 2
  %layout = extractvalue %Array %fields, 3
  %skipped = mul i64 %first, %item
  %direct = getelementptr i8, ptr %base, i64 %skipped
  %bytes = mul i64 %count, %item
  br i1 %finishing, label %finish, label %prepare
prepare:
  %is.broadcast = icmp eq i64 %role, 2
  br i1 %is.broadcast, label %broadcast, label %dense
dense:
  br i1 %ragged, label %copy.in, label %in.place
in.place:
  ret ptr %direct
copy.in:
  call void @llvm.memcpy.p0.p0.i64(ptr %scratch, ptr %direct, i64 %bytes, i1 false)
  br label %staged
broadcast:
  %expanded = call ptr @expand(ptr %scratch, ptr %base, ptr %layout, i64 %item, i64 %first, i64 %count, i1 %ragged)
  ret ptr %expanded
finish:
  %is.result = icmp eq i64 %role, 1
  br i1 %is.result, label %copy.out, label %staged
copy.out:
  call void @llvm.memcpy.p0.p0.i64(ptr %direct, ptr %scratch, i64 %bytes, i1 false)
  br label %staged
staged:
  ret ptr %scratch
}

define internal void @stage.all(ptr %launch, ptr %addresses, ptr %scratch, i64 %first, i64 %count, i1 %ragged, i1 %finishing) nounwind {
entry:
  %arrays.at = getelementptr %Launch, ptr %launch, i64 0, i32 4
  %arrays = load i64, ptr %arrays.at
  br label %each
each:
  %k = phi i64 [0, %entry], [%k.next, %each]
  %array = getelementptr %Launch, ptr %launch, i64 0, i32 5, i64 %k
  %own = getelementptr [$TILE x i64], ptr %scratch, i64 %k
  %address = call ptr @stage(ptr %array, ptr %own, i64 %first, i64 %count, i1 %ragged, i1 %finishing)
  %slot = getelementptr ptr, ptr %addresses, i64 %k
  store ptr %address, ptr %slot
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, %arrays
  br i1 %more, label %each, label %done
done:
  ret void
}

define void @drive(ptr %launch, ptr %scalars) nounwind {
entry:
  %fields = load { i64, i64, i64, ptr, i64 }, ptr %launch
  %size = extractvalue { i64, i64, i64, ptr, i64 } %fields, 1
  %share = extractvalue { i64, i64, i64, ptr, i64 } %fields, 2
  %kernel = extractvalue { i64, i64, i64, ptr, i64 } %fields, 3
  %arrays = extractvalue { i64, i64, i64, ptr, i64 } %fields, 4
  %addresses = alloca ptr, i64 %arrays
  %scratch = alloca [$TILE x i64], i64 %arrays, align 64
  br label %claim
claim:
  %start = atomicrmw add ptr %launch, i64 %share monotonic
  %limit = add i64 %start, %share
  %end = call i64 @llvm.umin.i64(i64 %limit, i64 %size)
  %any = icmp ult i64 %start, %size
  br i1 %any, label %tile, label %done
tile:
  %first = phi i64 [%start, %claim], [%first.next, %advance]
  %left = sub i64 %end, %first
  %count = call i64 @llvm.umin.i64(i64 %left, i64 $TILE)
  %spare = urem i64 %count, $LANES
  %ragged = icmp ne i64 %spare, 0
  call void @stage.all(ptr %launch, ptr %addresses, ptr %scratch, i64 %first, i64 %count, i1 %ragged, i1 false)
  call void %kernel(ptr %addresses, ptr %scalars, i64 %first, i64 %count)
  br i1 %ragged, label %unstage, label %advance
unstage:
  call void @stage.all(ptr %launch, ptr %addresses, ptr %scratch, i64 %first, i64 %count, i1 true, i1 true)
  br label %advance
advance:
  %first.next = add i64 %first, %count
  %more = icmp ult i64 %first.next, %end
  br i1 %more, label %tile, label %claim
done:
  ret void
}
